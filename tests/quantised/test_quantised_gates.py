"""Sound kernels pass wherever they round, and a wrong scale fails, in every form."""

from dataclasses import replace

import pytest
import torch

from epgate.harness.inputs.expert_form import named_form
from epgate.harness.inputs.model_form import PLAIN
from epgate.subjects.faults import quantised
from epgate.subjects.faults.quantised_sound import (
    AnyFormat,
    NVFP4InFP32,
    OnHopper,
    QuantisedBlock,
    QuantisedLayer,
    WeightsInBF16,
)
from epgate.subjects.protocols import FORMATS, Geometry, RouterForm


def layer(format, activation="swiglu", **more):
    form = named_form(PLAIN, activation).activation
    return replace(Geometry(160, 4, 3, 64, 12, form, format=format), **more)


def varied(base, **steps):
    return type(base.__name__, (base,), steps)


# Between them, each activation meets FP8 activations, and each recipe meets each place of the routing weight.
KERNELS = [
    (layer("fp8-block", bias=True), varied(AnyFormat, recipe="ceil", weighs_first=True)),
    (layer("fp8-block", "geglu", bias=True, weight_on_input=True), WeightsInBF16),
    (layer("fp8-channel", weight_on_input=True), OnHopper),
    (layer("fp8-channel", "relu2"), varied(OnHopper, weighs_first=True)),
    (layer("mxfp8", "situ"), varied(AnyFormat, recipe="floor")),
    (layer("mxfp8", "swiglu-oai", bias=True), varied(WeightsInBF16, recipe="floor", weighs_first=True)),
    (layer("mxfp4-fp8", "swiglu-clamp"), varied(AnyFormat, recipe="ceil", in_bf16=True)),
    (layer("mxfp4-fp8", "swiglu-clamp-after"), varied(AnyFormat, recipe=None)),
    (layer("mxfp4", "situ"), WeightsInBF16),
    (layer("int4", "swiglu-oai", bias=True), AnyFormat),
    (layer("nvfp4", "relu2"), WeightsInBF16),
]
each_kernel = pytest.mark.parametrize(
    ("geometry", "kernel"), KERNELS, ids=[f"{one.format}, {one.activation.name}" for one, _ in KERNELS]
)


@each_kernel
def test_a_sound_kernel_passes(geometry, kernel, failing):
    for gate, only in (("forward", "a"), ("activation", "sample"), ("codes", "run's"), ("promotion", "at 2 tokens")):
        assert not failing(kernel, geometry, gate, only)


@each_kernel
@pytest.mark.parametrize("scales", ["s_gate_up", "s_down"])
def test_one_experts_last_column_of_scales_doubled_fails(geometry, kernel, scales, failing):
    class Doubled(kernel):
        def scales(self, stacks, name, some):
            found = super().scales(stacks, name, some).clone()
            found[some == 1, :, -1] *= 2 if f"s_{name}" == scales else 1
            return found

    assert failing(Doubled, geometry, "forward", "draw 0")


@pytest.mark.parametrize("format", FORMATS[1:])
def test_plain_experts_are_exact_on_whole_numbers(format, checks):
    kernel = varied(OnHopper if format == "fp8-channel" else WeightsInBF16, weighs_first=True)
    (check,) = checks(kernel, layer(format), "forward", "draw 0").values()
    assert not check.findings and "exact" in check.comparisons and "bound" not in check.comparisons


def test_the_bound_allows_either_neighbouring_code_and_no_more(failing):
    def moved(steps):
        def cast(self, values):
            step = 2.0 ** (torch.frexp(values).exponent - 4)
            return (values / step).trunc() * step + (values / step).frac().sign() * step * steps

        return varied(AnyFormat, cast=cast)

    for steps in (0, 1):
        assert not failing(moved(steps), layer("fp8-block"), "forward", "normal")
        assert not failing(moved(steps), layer("fp8-block"), "forward", "few terms")
    assert failing(moved(3), layer("fp8-block"), "forward", "few terms")


DOWN_INPUT = "down GEMM's input"


def in_e5m2(kernel):
    """With the kernel's own recipe, which the fault's class would otherwise replace."""
    steps = {name: getattr(kernel, name) for name in ("formats", "activations", "features", "limits", "recipe")}
    return type("InE5M2", (quantised.DownInputInE5M2, kernel), steps)


@pytest.mark.parametrize(("geometry", "kernel"), KERNELS[:7], ids=[one.activation.name for one, _ in KERNELS[:7]])
def test_the_down_gemms_input_fails_in_e5m2_and_passes_in_e4m3(geometry, kernel, checks, failing):
    assert not failing(kernel, geometry, "codes", DOWN_INPUT)
    found = checks(in_e5m2(kernel), geometry, "codes", DOWN_INPUT)
    assert len(found) == 2 and all("cast to E5M2" in check.findings[-1].message for check in found.values())


def test_a_blocks_slots_do_not_hide_each_others_e5m2(failing):
    router = RouterForm("sigmoid", True, True, 2.5, 1, 1, "top2")
    geometry, kernel = layer("mxfp8", router=router, shared_intermediate=32), KERNELS[0][1]
    assert not failing(varied(QuantisedBlock, experts_class=kernel), geometry, "codes", DOWN_INPUT)
    assert len(failing(varied(QuantisedBlock, experts_class=in_e5m2(kernel)), geometry, "codes", DOWN_INPUT)) == 2


class LiftsItsScales(quantised.SubnormalScalesFlushed):
    """As Marlin does: all of a projection's block scales go up by the power of two that the largest has room for."""

    def scales(self, stacks, name, some):
        stored = stacks[f"s_{name}"].float()
        lift = (448 / stored.max()).log2().floor().exp2()
        lifted = {f"s_{name}": (stored * lift).to(torch.float8_e4m3fn), f"g_{name}": stacks[f"g_{name}"] / lift}
        return super().scales(stacks | lifted, name, some)


def test_subnormal_block_scales_may_be_lifted_and_not_flushed(failing):
    block = layer("nvfp4", router=RouterForm("sigmoid", True, True, 2.5, 1, 1, "top2"))
    for kernel, cases in ((WeightsInBF16, 0), (LiftsItsScales, 0), (quantised.SubnormalScalesFlushed, 2)):
        assert len(failing(kernel, layer("nvfp4"), "codes", "subnormal")) == cases
        assert len(failing(varied(QuantisedBlock, experts_class=kernel), block, "codes", "subnormal")) == cases


def test_the_tile_for_two_tokens_fails_until_it_keeps_to_one_scale_block(failing):
    default = Geometry(128, 8, 2, 32, 24, format="fp8-block")
    assert list(failing(quantised.TileSpansTwoBlocks, default, "forward", "T=")) == ["T=2, in several scale blocks"]
    assert not failing(varied(quantised.TileSpansTwoBlocks, depths={2: 128}), default, "forward", "T=")


@pytest.mark.parametrize(
    ("fault", "tokens", "gate", "only"),
    [
        (quantised.ScalesTakenForPowersOfTwo, 1, "codes", "code while decoding, H=288, I=160, E=4, K=2, T=1"),
        (quantised.RaggedBlockSharesAScale, 2, "codes", "decoding, H=288, I=160, E=4, K=2, T=2"),
        (quantised.OverflowIsNotClamped, 1, "codes", "saturating while decoding"),
        (quantised.MinusEightClamped, 8, "codes", "decoding, H=288, I=160, E=4, K=2, T=8"),
        (quantised.SplitSumsInBF16, 1, "promotion", "1 token"),
    ],
)
def test_a_fault_in_the_kernel_for_decoding_alone_fails(fault, tokens, gate, only, failing):
    class Decoding(AnyFormat):
        recipe, when = fault.recipe, tokens

        def forward(self, x, *rest, **more):
            faulty = len(x) == self.when
            return (fault(self.geometry, self.device) if faulty else super()).forward(x, *rest, **more)

    geometry = layer(fault.formats[0])
    assert failing(Decoding, geometry, gate, only)
    assert not failing(varied(Decoding, when=0), geometry, gate, only)


def test_whole_numbers_show_a_lost_output_with_many_slots_and_no_anchors(checks):
    class Zeros(AnyFormat):
        def forward(self, x, *rest, **more):
            return torch.zeros_like(x)

    # I, H and K are in about the proportions of a model with latent experts.
    geometry = layer("fp8-channel", "relu2", hidden=32, intermediate=256, experts=32, top_k=32, max_tokens=4)
    assert checks(Zeros, geometry, "forward", "draw 0")["draw 0"].findings
    assert not checks(OnHopper, geometry, "forward", "draw 0")["draw 0"].findings


def test_the_gates_global_scale_for_up_fails_until_up_has_its_own(failing):
    assert failing(quantised.GatesGlobalScaleForUp, layer("nvfp4"), "forward", "draw 0")
    assert not failing(NVFP4InFP32, layer("nvfp4"), "forward", "draw 0")


@pytest.mark.parametrize(("chain", "declared"), [(32, 32), (64, 32), (96, 128), (160, 128), (256, 256), (288, 256)])
def test_a_subject_is_held_to_its_promotion_interval(chain, declared, failing):
    subject = varied(OnHopper, chain=chain, limits={"promotion_interval": declared})
    found = failing(subject, layer("fp8-channel"), "promotion", "at 2 tokens")
    assert len(found) == 2 * (chain > declared)
    assert all(f"more than {declared} FP8 products" in message for message in found.values())


def test_an_unpromoted_kernel_that_says_so_passes_at_a_models_width(failing):
    subject = varied(OnHopper, chain=2**31, limits={"promotion_interval": False})
    wide = layer("fp8-channel", hidden=7168, intermediate=16, experts=3, max_tokens=2)
    assert not failing(subject, wide, "forward", "draw 0") and not failing(subject, wide, "forward", "normal")


class SlotBySlot(AnyFormat):
    reduction = "fp32_products"

    def forward(self, x, expert_ids, weights, w_gate_up, w_down, **more):
        out = torch.zeros(x.shape)
        for slot in range(expert_ids.shape[1]):
            ids = expert_ids[:, slot, None].expand_as(expert_ids).masked_fill(torch.arange(3) > 0, -1)
            out += super().forward(x, ids, torch.ones_like(weights), w_gate_up, w_down, **more) * weights[:, slot, None]
        return out.bfloat16()


@pytest.mark.parametrize("format", FORMATS[1:])
def test_a_declared_reduction_is_held_bit_for_bit(format, failing):
    geometry = layer(format, hidden=64, intermediate=256)
    assert not failing(SlotBySlot, geometry, "arithmetic", "ing")
    assert failing(varied(SlotBySlot, reduction="canonical_v1"), geometry, "arithmetic", "residual")


def test_a_sound_layer_passes(failing):
    for gate, only in (("forward", "draw 0"), ("codes", "run's"), ("promotion", "at 2 tokens")):
        assert not failing(QuantisedLayer, layer("fp8-block"), gate, only)


@pytest.mark.parametrize("format", ["fp8-channel", "nvfp4"])
def test_a_sound_block_passes(format, failing):
    geometry = layer(format, router=RouterForm("sigmoid", True, True, 2.5, 1, 1, "top2"), shared_intermediate=48)
    for gate, only in (("choice", "draw 0"), ("forward", ""), ("codes", "run's"), ("promotion", "at 2 tokens")):
        assert not failing(QuantisedBlock, geometry, gate, only)
