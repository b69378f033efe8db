"""Subjects written from the protocol alone, and what the gates say of the seeded faults."""

import pytest
import torch
from torch.nn.functional import one_hot, silu

import epgate
from epgate.subjects.faults import experts, wgrad
from epgate.subjects.faults.experts_sound import Loop
from epgate.subjects.faults.hooks import with_gradient


class Careful:
    """Refuses all that a gate may not demand."""

    kind = "experts"

    def __init__(self, geometry, device):
        self.geometry = geometry

    def forward(self, x, expert_ids, weights, w_gate_up, w_down):
        geometry, ids = self.geometry, expert_ids.sort(dim=1).values
        down = geometry.experts, geometry.hidden, geometry.intermediate
        if expert_ids.dtype != torch.int64 or not all(t.is_contiguous() for t in (x, weights, w_gate_up, w_down)):
            raise TypeError("int64 ids and contiguous tensors only")
        if len(x) > geometry.max_tokens or w_down.shape != down or ((ids < -1) | (ids >= geometry.experts)).any():
            raise ValueError("outside the geometry")
        if ((ids[:, 1:] == ids[:, :-1]) & (ids[:, 1:] >= 0)).any():
            raise ValueError("a repeated id")
        return self.compute(x, expert_ids, weights, w_gate_up, w_down)


class DenseMasks(Careful):
    def compute(self, x, ids, weights, w_gate_up, w_down):
        hit = ids == torch.arange(len(w_down))[:, None, None]
        mask, share = hit.any(dim=2, keepdim=True), torch.where(hit, weights, 0).sum(dim=2, keepdim=True)
        gate, up = (torch.where(mask, x.double(), 0) @ w_gate_up.double().mT).chunk(2, dim=2)
        return torch.where(mask, (silu(gate) * up * share) @ w_down.double().mT, 0).sum(dim=0).bfloat16()


class NarrowLimits(Careful):
    """It would fail past each limit that it declares."""

    limits = {"backward": False, "inactive_slots": False, "batch_invariant": False, "max_tokens": 40, "max_top_k": 4}

    @torch.no_grad()
    def compute(self, x, ids, weights, w_gate_up, w_down):
        out, mask = torch.zeros_like(x), one_hot(ids[:40, :4], len(w_down))
        for expert in ids.unique().tolist():
            token, slot = mask[:, :, expert].nonzero(as_tuple=True)
            gate, up = (x[token] @ w_gate_up[expert].T).chunk(2, dim=1)
            out.index_add_(0, token, (silu(gate) * up) @ w_down[expert].T * weights[token, slot, None].bfloat16())
        return out


class WgradByIndexAdd:
    kind = "wgrad"

    def __init__(self, geometry, device):
        self.shape, self.most = (
            (geometry.experts, geometry.hidden, geometry.intermediate),
            geometry.max_tokens * geometry.top_k,
        )

    def accumulate(self, grad_rows, act_rows, offsets, out):
        if out.shape != self.shape or not offsets[-1] == len(grad_rows) <= self.most:
            raise ValueError("outside the geometry")
        owners = torch.bucketize(torch.arange(len(grad_rows)), offsets.contiguous(), right=True)
        out.index_add_(0, owners, grad_rows.float()[:, :, None] * act_rows.float()[:, None])


@pytest.mark.slow
@pytest.mark.parametrize("subject", [DenseMasks, NarrowLimits, WgradByIndexAdd])
def test_a_plain_sound_subject_passes(first_finding, subject):
    assert first_finding(subject) is None


class OtherSlopeFormula(Loop):
    """SiLU's derivative as silu + s (1 - silu) in FP32, which loses its 1 past 2^24."""

    def activate(self, gate, up):
        sigmoid, value = gate.detach().float().sigmoid(), silu(gate.detach().float())
        return (value + (gate - gate.detach()) * (value + sigmoid * (1 - value))) * up


def test_a_derivative_that_cancels_at_large_gates_fails(first_finding):
    assert "the gradient of x" in first_finding(OtherSlopeFormula, "gradients")


class ScoreGradientScaled(Loop):
    def combine(self, outputs, shares, token, tokens):
        return super().combine(outputs, with_gradient(shares, lambda grad: grad * 1.001), token, tokens)


class NaNGradientHidden(Loop):
    def gather(self, x, token):
        return with_gradient(super().gather(x, token), torch.nan_to_num)


class DetachedWhenIdle(Loop):
    def combine(self, outputs, shares, token, tokens):
        out = super().combine(outputs, shares, token, tokens)
        return out if len(token) else out.detach()


def test_a_graph_lost_on_an_empty_batch_is_blamed_on_gradients_alone(first_finding):
    assert first_finding(DetachedWhenIdle, "sequence") is None


class MasksByMultiplying(Loop):
    def forward(self, x, expert_ids, weights, w_gate_up, w_down):
        return super().forward(x, expert_ids.clamp(min=0), weights * (expert_ids >= 0), w_gate_up, w_down)


@pytest.mark.parametrize(
    ("subject", "gate", "words"),
    [
        (ScoreGradientScaled, "gradients", "the gradient of the routing weights at token 0"),
        (NaNGradientHidden, "gradients", "for NaN tokens, the gradient of x"),
        (DetachedWhenIdle, "gradients", "cut off from autograd"),
        (MasksByMultiplying, "right-or-refused", "infinite weights on inactive slots"),
        (experts.GeluForSilu, "activation", "swiglu at gate"),
        (experts.SplitKInBF16, "arithmetic", "partial sums in less than FP32"),
        (experts.ActivationTruncated, "arithmetic", "rounded to nearest"),
        (experts.WeightGradientLosesTail, "gradients", " rows), gate channel"),
        (experts.SplitKInArrivalOrder, "rerun", '"deterministic": False'),
        (experts.GatherByOneHot, "payload", "NaN where a number is due"),
        (experts.WeightsReshaped, "shapes", "was accepted"),
        (experts.KernelChosenByRowCount, "invariance", "the output alone"),
        (experts.LoneRowInFP32, "invariance", '"batch_invariant": False'),
        (experts.RoutesCachedByAddress, "sequence", "the output at token"),
        (experts.SavedRowsShareAWorkspace, "microbatches", "the gradient of w_gate_up"),
        (experts.MainGradAddendRounded, "main-grad", "what was added to w_gate_up.main_grad"),
        (experts.MainGradOfAnyShape, "main-grad", "exchanged was accepted"),
        (wgrad.WgradOverwrites, "accumulation", "Overwritten"),
        (wgrad.WgradAddendRounded, "accumulation", "Rounding only"),
        (wgrad.WgradWritesPastTheEnd, "accumulation", "the guard band after it"),
        (wgrad.WgradTakesTransposedBuffer, "shapes", "was accepted"),
        (wgrad.WgradRefusesTooLate, "shapes", "written before the refusal"),
        (wgrad.WgradGuessesTheLayout, "boundaries", "Transposed"),
        (wgrad.WgradPadsWithRowZero, "payload", "NaN where a number is due"),
        (wgrad.WgradReadsPastLastOffset, "right-or-refused", "rows past the last offset"),
    ],
)
def test_a_failure_names_its_cause(first_finding, subject, gate, words):
    assert words in (first_finding(subject, gate) or "passed")


@pytest.mark.slow
def test_training_passes_the_bridge_and_fails_a_transposed_write_at_the_first_step(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    report = epgate.run("bridge", experts.DownGradientTransposed, gates="training", out=tmp_path / "out")
    assert [receipt.setting.world for receipt in report.receipts] == [8, 8]
    (sound,), (faulty,) = (receipt.results for receipt in report.receipts)
    assert sound.verdict == "passed"
    first, last = next(map(float, note.split()[1:4:2]) for note in sound.notes if note.startswith("loss"))
    assert last < first / 2
    assert faulty.verdict == "failed"
    assert "in step 1, w_down.main_grad" in faulty.reason
    assert "Transposed" in faulty.reason
