from pathlib import Path


def test_refusals_checkpoints_and_few_slots_on_two_ranks(on_ranks):
    assert on_ranks(Path(__file__).with_name("two_ranks.py"), 2) == 2
