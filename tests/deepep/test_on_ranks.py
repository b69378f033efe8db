"""The adapters' logic on the imitation, and on DeepEP itself where it can run."""

from pathlib import Path

import pytest

from epgate.subjects.adapters.deepep.library import obstacle

HERE = Path(__file__).parent


@pytest.mark.parametrize(("device", "world"), [("cpu", 4), ("cuda", 8)], ids=["imitation", "deepep"])
def test_every_check_holds_on_every_rank(on_ranks, device, world):
    if device == "cuda" and (reason := obstacle(world, low_latency=True)):
        pytest.skip(reason)
    assert on_ranks(HERE / "on_ranks.py", world, device) == world
