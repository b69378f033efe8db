from pathlib import Path


def test_every_byte_in_every_position_survives_all_to_all(on_ranks):
    assert on_ranks(Path(__file__).with_name("scale_ranks.py"), 4) == 4
