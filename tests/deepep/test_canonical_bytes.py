"""The example receipts show that the canonical combine's bytes ignore the transport and the world size."""

from pathlib import Path

import pytest

from epgate.gates.core.catalogue import ROUTINGS
from epgate.harness.admission.receipt_files import read_receipts

EXAMPLES = Path(__file__).parents[2] / "examples" / "gpu"


def results(folder, subject, world):
    receipts = read_receipts([EXAMPLES / folder / "receipts"], None).receipts
    return [one for it in receipts if (it.subject.name, it.setting.world) == (subject, world) for one in it.results]


def test_the_same_tokens_have_the_same_bytes_at_worlds_8_and_16_and_over_v1():
    runs = [("deepep-v2-canonical", 8), ("deepep-v2-canonical", 16), ("deepep-canonical", 8)]
    first, *others = ([one.invariants for one in results("deepep-v2", *run) if one.invariants] for run in runs)
    assert first and others == [first, first]


@pytest.mark.parametrize("world", [8, 16])
def test_at_4096_tokens_outputs_and_gradients_are_those_of_all_to_all(world):
    v2, plain = (
        {(one.gate, one.routing): one.output_sha256 for one in results(*run, world) if one.gate != "world-invariance"}
        for run in (("deepep-v2", "deepep-v2-canonical"), ("transports", "all-to-all"))
    )
    assert v2 == plain and len(set(v2.values())) == 2 * len(ROUTINGS)
