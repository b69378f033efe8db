"""What `identify` and `selftest` read from a subject."""

import pytest
import torch

from epgate.gates import tolerance
from epgate.gates.core.driver import Instance
from epgate.gates.experts.probe import weighted_sum
from epgate.subjects.adapters.grouped_mm import GroupedMM, GroupedMMWgrad
from epgate.subjects.faults.experts import GateAndUpExchanged
from epgate.subjects.faults.experts_sound import MainGradLoop


def test_experts_can_be_made_to_sum_any_terms(context_of):
    context, generator = context_of(GroupedMM), torch.Generator().manual_seed(0)
    tokens, slots = 45, context.geometry.top_k  # more than one call holds
    terms = torch.randn(tokens, slots, context.geometry.hidden, generator=generator).bfloat16()
    ids = torch.rand(tokens, context.geometry.experts, generator=generator).argsort(dim=1)[:, :slots]
    ids[::3, 1] = -1
    weights = torch.rand(tokens, slots, generator=generator)
    products = terms.float() * (weights * (ids >= 0))[:, :, None]
    assert torch.equal(weighted_sum(Instance(context), terms, ids, weights)[0], sum(products.unbind(1)).bfloat16())


@pytest.mark.parametrize(
    ("subject", "close"),
    [(GroupedMM, True), (MainGradLoop, True), (GateAndUpExchanged, False), (GroupedMMWgrad, True)],
)
def test_the_tolerance_tests_give_notes_and_no_findings(context_of, subject, close):
    plain = context_of(subject)
    tolerance.run(context := context_of(subject, tolerance.plain_case(plain.declared.kind, plain.geometry, True)))
    assert ("allclose" not in context.notes) == close
    assert context.check.elements and not context.check.findings
