"""When a subject is asked to work in subgroups."""

from dataclasses import replace

import pytest

from epgate.gates.common import subgroups
from epgate.gates.core.catalogue import modes
from epgate.gates.core.check import NotMeasured
from epgate.gates.core.reach import subgroup_size
from epgate.subjects.adapters.deepep.low_latency import LowLatency
from epgate.subjects.adapters.deepep.normal import Normal
from epgate.subjects.faults.transports import Transport


def mode_for(**limits):
    return next(mode for mode in modes("transport", limits, (), "cpu") if mode.gate.name == "subgroups")


@pytest.mark.parametrize(
    ("world", "worlds", "size"), [(8, None, 4), (3, None, 1), (1, None, None), (16, (2, 16), 2), (8, (8, 16), None)]
)
def test_groups_are_the_largest_that_the_subject_takes(world, worlds, size):
    assert subgroup_size(world, worlds) == size


def test_a_limit_rules_the_gate_out():
    assert (mode_for().barred_by, mode_for(subgroups=False).barred_by) == (None, "subgroups")
    assert (mode_for().not_at, mode_for(worlds=(8, 16)).not_at) == ((1,), (8,))


def test_single_ranks_show_nothing():
    assert [world for world in range(2, 10) if mode_for().moot(world)] == [2, 3, 5, 7]
    assert mode_for(worlds=(1, 8)).moot(8) and not mode_for(worlds=(2, 8)).moot(8)


def test_at_a_prime_world_it_can_fail_but_not_pass(measure):
    subjects = ["epgate.subjects.faults.transports:Transport", "epgate.subjects.faults.subgroups:ForgetsItsGroup"]
    receipts = measure(1, subject=subjects, world=[2], gate=["subgroups"], shrink=[0])
    found = {receipt.subject.name.rpartition(":")[2]: receipt.results[0] for receipt in receipts}
    assert (found["Transport"].verdict, found["ForgetsItsGroup"].verdict) == ("not_measured", "failed")
    assert "single ranks" in found["Transport"].reason


def test_a_machine_that_cannot_run_subgroups_measures_nothing(context_of):
    class NeedsMore(Transport):
        @staticmethod
        def subgroups_unavailable(device, world):
            return f"not on {device} at world {world}"

    context = context_of(NeedsMore)
    context.case = replace(context.case, params={"size": 1, "split": "consecutive"})
    with pytest.raises(NotMeasured, match="not on cpu at world 1"):
        subgroups.run(context)


def test_deepep_is_not_asked_to_start_nvshmem_for_another_group():
    assert mode_for(**LowLatency.limits).barred_by == "subgroups"
    assert [Normal.subgroups_unavailable("cuda", world) is None for world in (8, 24, 32)] == [True, True, False]
