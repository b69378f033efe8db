"""All-to-all on four real ranks, as a trainer would use it. The ranks start once and go through every scenario."""

from pathlib import Path


def test_every_scenario_on_every_rank(on_ranks):
    assert on_ranks(Path(__file__).with_name("all_to_all_ranks.py"), 4) == 4
