"""Do the native metadata and its fallback both equal the oracle's, bit for bit?"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from epgate.gates.bridge.scale_carrier import every_byte, off_by_a_byte
from epgate.gates.core.case import Case, CaseBuilder
from epgate.gates.core.context import RankContext
from epgate.gates.core.memory import dirty_free_memory
from epgate.gates.core.snapshot import raw
from epgate.gates.inputs.routing import routes_of
from epgate.oracles.metadata import carrier_words, routing_metadata, scale_tiles
from epgate.subjects.protocols import ceil_div

RANKS = 8  # whose share of the experts is local
TOKENS = 160
# Past what one pass of a whole GPU covers, a slot a thread.
MANY_SLOTS = 70_000


def cases(builder: CaseBuilder) -> Iterator[Case]:
    geometry = builder.geometry
    whole_words = {"hidden": builder.width(ceil_div(geometry.hidden, 128) * 128), "max_tokens": TOKENS}
    share = ceil_div(geometry.experts, RANKS)
    for draw in builder.draws(3 if builder.routing == "dropped-slots" else 1):
        yield builder.case(f"draw {draw.number}, unpadded", draw, whole_words, local=geometry.experts, block=1)
        yield builder.case(f"draw {draw.number}, scales", draw, whole_words, local=share, block=128, scales="words")
    if builder.routing != "balanced":
        return
    narrow = {"hidden": builder.width(1152), "intermediate": 128, "max_tokens": TOKENS}
    for label, sizes, params in (
        ("FP8 outputs", narrow, {"scales": "bytes", "block": 128, "fp8": True}),
        ("a last tile that is part full", narrow, {"scales": "words"}),
        ("one int32 a scale", narrow, {"scales": "wide"}),
        ("scales at an odd address", narrow, {"scales": "odd address"}),
        ("a row of scales that ends inside a word", {**narrow, "hidden": builder.width(136)}, {"scales": "bytes"}),
        ("strided ids and scores", narrow, {"strided": True}),
        ("one expert", narrow, {"local": 1, "block": 128}),
        ("repeated ids", narrow, {"repeats": True}),
        ("top-1", {**narrow, "top_k": 1}, {}),
        ("many experts", {**narrow, "experts": 500, "top_k": 10}, {"local": 500}),
        ("very many experts", {**narrow, "experts": 600, "top_k": 33}, {"local": 600}),
    ):
        yield builder.case(label, None, sizes, **{"local": share, "block": 3, **params})
    if builder.device == "cuda":
        many = {**narrow, "max_tokens": MANY_SLOTS // geometry.top_k}
        yield builder.case("many rows", None, many, local=ceil_div(geometry.experts, 2), block=128, scales="words")
    yield builder.case("bad input", None, narrow, local=share, block=1, scales="words", bad=True)


@dataclass
class _Received:
    """As DeepEP delivers it: local ids in their own slots, -1 in the others."""

    ids: Tensor
    scores: Tensor
    scales: Tensor
    experts: int
    block: int

    @cached_property
    def indices(self) -> dict[str, list[int]]:
        return routing_metadata(self.ids.tolist(), raw(self.scores).tolist(), self.experts, self.block)

    @property
    def counts(self) -> list[int]:
        return [end - start for start, end in zip(self.indices["offsets"], self.indices["ends"], strict=False)]


def _receive(context: RankContext) -> _Received:
    local, ids = context.params["local"], routes_of(context.spec).ids
    if context.params.get("repeats"):
        ids = ids % min(4, local + 1) - 1
    elif local < context.geometry.experts:
        # The rank that the routing singles out is the last. Every seventh row stays even if it has no route here.
        ids = np.maximum(ids - (context.geometry.experts - local), -1)
        ids = ids[(ids >= 0).any(axis=1) | (np.arange(len(ids)) % 7 == 6)]
    # Scores are only moved, so any bits will do: NaNs, subnormals and -0 among them.
    bits = np.random.default_rng([context.seed, 31]).integers(-(2**31), 2**31, ids.shape, dtype=np.int32)
    bits.flat[::13], bits.flat[1::13] = -(2**31), 0x7F800001
    # Padded layouts come from int32 ids, so both types are met under every routing.
    dtype = torch.int32 if context.params["block"] == 128 else torch.int64
    scales = every_byte(len(ids), ceil_div(context.geometry.hidden, 32))
    scores = torch.tensor(bits).view(torch.float32)
    return _Received(torch.tensor(ids, dtype=dtype), scores, scales, local, context.params["block"])


def _arguments(context: RankContext, received: _Received) -> dict[str, Tensor]:
    form, device = context.params.get("scales"), context.device
    given = {"ids": received.ids.to(device, copy=True), "scores": received.scores.to(device, copy=True)}
    if context.params.get("strided"):
        given = {name: tensor.T.contiguous().T for name, tensor in given.items()}
    given["scores"].requires_grad_()
    rows, groups = received.scales.shape
    if form == "words" and groups % 4 == 0:
        words = torch.tensor(carrier_words(received.scales.tolist()), dtype=torch.int32, device=device)
        given["scales"] = words.view(rows, groups // 4)
    elif form:
        scales = received.scales.to(device, torch.int32 if form == "wide" else torch.uint8, copy=True)
        given["scales"] = off_by_a_byte(scales) if form == "odd address" else scales
    return given


def _expected(context: RankContext, received: _Received) -> dict[str, Tensor]:
    due = {name: torch.tensor(values, dtype=torch.int32) for name, values in received.indices.items()}
    due["slot_to_row"] = due["slot_to_row"].long().view(received.ids.shape)
    due["scores"] = due["scores"].view(torch.float32)
    gather, groups = received.indices["gather"], received.scales.shape[1] if context.params.get("scales") else 0
    tiles = np.array(scale_tiles(received.scales.tolist(), groups, gather), dtype=np.uint8)
    due["scales"] = torch.tensor(tiles).view(ceil_div(len(gather), 128), ceil_div(groups, 4), 512)
    return due


def _outputs(context: RankContext, padded: int) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
    width = context.geometry.intermediate
    if not context.params.get("fp8"):
        return {"pre": ((padded, 2 * width), torch.bfloat16), "post": ((padded, width), torch.bfloat16)}
    return {
        "pre": ((padded, 2 * width), torch.float8_e4m3fn),
        "post": ((padded, width), torch.float8_e4m3fn),
        "pre_scales": ((padded, 2 * width // 32), torch.uint8),
        "post_scales": ((padded // 128, width // 128, 512), torch.uint8),
    }


def run(context: RankContext) -> None:
    subject, received = context.open(), _receive(context)
    derive = context.call("setup", getattr, subject, "metadata")

    def call(native: bool, counts: list[int], ids: Tensor, scores: Tensor, scales: Tensor | None = None) -> Any:
        return derive(ids, scores, counts, scales, received.block, bool(context.params.get("fp8")), native)

    due = None if context.params.get("bad") else _expected(context, received)
    for native, path in ((True, "the preferred path"), (False, "the fallback")):
        given = _arguments(context, received)
        if due is None:
            _refusals(context, path, partial(call, native), received.counts, given)
            continue
        dirty_free_memory(context.device, received.ids.numel(), 2**19)
        with context.unchanged("experts", **given):
            result = context.call("experts", call, native, received.counts, **given)
            # A second result must not take the first one's memory.
            other = replace(received, ids=received.ids.flip(0))
            context.call("experts", call, native, received.counts, **_arguments(context, other))
        _judge(context, path, result, due)


def _judge(context: RankContext, path: str, result: object, due: dict[str, Tensor]) -> None:
    check, extents = context.check, []
    for name, (shape, dtype) in _outputs(context, len(due["gather"])).items():
        got, what = context.call("experts", getattr, result, name), f"the gated output `{name}` of {path}"
        if check.tensor("experts", what, got, shape, dtype) and got.numel():
            usable = got.is_contiguous() and got.data_ptr() % 16 == 0 and not got.requires_grad
            if check.that("experts", usable, f"{what} must be contiguous, on a 16-byte boundary and outside autograd"):
                extents.append((got.data_ptr(), got.data_ptr() + got.nbytes))
                # As the GEMM will: whatever shares this memory is damaged before it is compared.
                got.view(torch.uint8).fill_(0x5A)
    apart = all(end <= start for (_, end), (start, _) in pairwise(sorted(extents)))
    check.that("experts", apart, f"the gated outputs of {path} overlap")
    for name, want in due.items():
        got, what = context.call("experts", getattr, result, name), f"`{name}` of {path}"
        if check.tensor("experts", what, got, want.shape, want.dtype):
            check.that("experts", not got.requires_grad, f"{what} requires a gradient, but metadata is forward-only")
            check.output(got)
            check.bits("experts", what, got, want)


def _refusals(context: RankContext, path: str, call: Any, counts: list[int], given: dict[str, Tensor]) -> None:
    ids, scores, scales = given["ids"], given["scores"].detach(), given["scales"]
    bad: dict[str, tuple[list[int], dict[str, Tensor]]] = {
        "a column of scales too many": (counts, {"scales": torch.cat([scales, scales[:, :1]], dim=1)}),
        "a row of scales too few": (counts, {"scales": scales[1:]}),
        "FP32 scales": (counts, {"scales": scales.float()}),
        "scores of another shape": (counts, {"scores": scores[1:]}),
        "FP32 ids": (counts, {"ids": ids.float()}),
    }
    # A GPU cannot refuse these without making the host wait. It may stop with a device-side assertion.
    if context.device.type == "cpu":
        beyond = ids.clone()
        beyond[-1, -1] = len(counts)
        bad["counts that are too small"] = ([0] * len(counts), {})
        bad["counts that are too large"] = ([counts[0] + 1, *counts[1:]], {})
        bad["an id past the last local expert"] = (counts, {"ids": beyond})
    for what, (listed, changed) in bad.items():
        context.refuses("experts", f"{what}, on {path},", partial(call, listed), **{**given, **changed})
