"""A case that is large enough to wrap an offset must also be sharp enough to show what then goes wrong."""

from dataclasses import replace

import pytest

from epgate.gates.common import large_offsets
from epgate.gates.core.case import CaseBuilder
from epgate.harness.ranks.conformance import declaration_of
from epgate.subjects.faults.experts_sound import Loop
from epgate.subjects.protocols import Geometry


class Sound(Loop):
    limits = {"backward": False}


class OneSlotMisread(Sound):
    """Reads the row of the token before, for each token's first slot."""

    def routes(self, expert_ids):
        token, self.slot, experts = super().routes(expert_ids)
        return token, self.slot, experts

    def gather(self, x, token):
        return super().gather(x, token - (self.slot == 0).long())


BUILDER = CaseBuilder(Geometry(64, 8, 2, 32, 24), 1, "cpu", declaration_of(Sound, {}), "balanced")
CASES = [case for case in large_offsets.cases(BUILDER) if not case.params.get("covering")]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.label)
def test_at_the_widths_of_each_case_one_misread_slot_shows(context_of, case):
    few = replace(case, geometry=replace(case.geometry, max_tokens=5), params={**case.params, "wants": False})
    for subject in (Sound, OneSlotMisread):
        context = context_of(subject, few)
        large_offsets.run(context)
        assert bool(context.check.findings) == (subject is OneSlotMisread)
