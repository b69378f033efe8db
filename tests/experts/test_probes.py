"""What `identify` and `selftest` read from a subject."""

import pytest
import torch

from epgate.gates.experts.plain import plain_run
from epgate.gates.experts.probe import weighted_sum
from epgate.gates.wgrad.plain import plain_run as plain_wgrad
from epgate.subjects.adapters.grouped_mm import GroupedMM, GroupedMMWgrad
from epgate.subjects.faults.experts import GateAndUpExchanged
from epgate.subjects.faults.experts_sound import MainGradLoop


def test_experts_can_be_made_to_sum_any_terms(trial_of):
    trial, generator = trial_of(GroupedMM), torch.Generator().manual_seed(0)
    tokens, slots = 45, trial.geometry.top_k  # more than one call holds
    terms = torch.randn(tokens, slots, trial.geometry.hidden, generator=generator).bfloat16()
    ids = torch.rand(tokens, trial.geometry.experts, generator=generator).argsort(dim=1)[:, :slots]
    ids[::3, 1] = -1
    weights = torch.rand(tokens, slots, generator=generator)
    products = terms.float() * (weights * (ids >= 0))[:, :, None]
    assert torch.equal(weighted_sum(trial, trial.open(), terms, ids, weights), sum(products.unbind(1)).bfloat16())


@pytest.mark.parametrize(
    ("run", "subject", "close"),
    [
        (plain_run, GroupedMM, [True] * 5),
        (plain_run, MainGradLoop, [True] * 5),
        (plain_run, GateAndUpExchanged, [False] * 5),
        (plain_wgrad, GroupedMMWgrad, [True]),
    ],
)
def test_a_plain_run_gives_pairs_and_no_findings(trial_of, run, subject, close):
    trial = trial_of(subject)
    assert [bool((got - want).norm() < want.norm() / 50) for got, want in run(trial)] == close
    assert not trial.check.findings
