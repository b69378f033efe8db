"""Scales and metadata against the loop oracle, on both paths."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from epgate.oracles.metadata import carrier_words, routing_metadata, scale_tiles
from epgate.subjects.bridge import Bridge, pack_scales, unpack_scales


def test_the_oracle_on_a_case_worked_by_hand():
    assert routing_metadata([[2, -1], [-1, -1], [2, 0]], [[7, 1], [2, 3], [8, 9]], experts=3, block=2) == {
        "offsets": [0, 2, 2, 4],
        "ends": [1, 2, 4],
        "gather": [2, 0, 0, 2],
        "scatter": [2, 3, 0, 1],
        "reverse": [2, 3, 0],
        "token_offsets": [0, 1, 1, 3],
        "source": [0, 4, 5],
        "slot_to_row": [2, -1, -1, -1, 3, 0],
        "scores": [7, 8, 9, 0],
    }
    assert carrier_words([[1, 2, 3, 4, 0, 0, 0, 128]]) == [[0x04030201, -(2**31)]]
    tiles = scale_tiles([[0] * 5, [0, 0, 0, 0, 9]], 5, [0] * 161 + [1])
    assert (len(tiles), tiles.index(9), tiles.count(1)) == (2048, 3 * 512 + 16 + 4, 2048 - 162 * 5)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.integers(0, 70), st.integers(1, 9), st.integers(1, 300), st.sampled_from([1, 2, 7, 128]), st.integers(1, 400))
def test_both_paths_equal_the_oracle(rows, top_k, experts, block, hidden):
    torch.manual_seed(rows)
    ids, scores = torch.randint(-3, min(experts, 6), (rows, top_k)).clamp(min=-1), torch.randn(rows, top_k)
    ids[ids == 0] = experts - 1
    groups = -(-hidden // 32)
    scales = torch.randint(256, (rows, groups), dtype=torch.uint8)
    want = routing_metadata(ids.tolist(), scores.view(torch.int32).tolist(), experts, block)
    counts = torch.bincount(ids[ids >= 0], minlength=experts).tolist()
    for native in (True, False):
        meta = Bridge("cpu", block=block, native=native).metadata(ids, scores, counts, hidden, 3, scales)
        meta = meta._replace(scores=meta.scores.view(torch.int32))
        assert {name: getattr(meta, name).flatten().tolist() for name in want} == want
        assert meta.scales.numpy().tobytes() == scale_tiles(scales.tolist(), groups, want["gather"])


def test_packing_shares_memory():
    scales = torch.arange(16, dtype=torch.uint8).view(2, 8)
    words = pack_scales(scales)
    assert words.data_ptr() == scales.data_ptr() == unpack_scales(words).data_ptr()


@pytest.mark.parametrize(
    ("change", "note"),
    [
        ({}, "metadata: native, on apache-tvm-ffi"),
        ({"ids": torch.zeros(2, 6, dtype=torch.int64)[:, ::2]}, "ids or scores are not contiguous"),
        ({"scales": torch.ones(9, dtype=torch.uint8)[1:].view(2, 4)}, "not aligned to a word"),
        ({"scales": torch.ones(2, 3, dtype=torch.uint8), "hidden": 96}, "not whole, adjacent words"),
    ],
)
def test_the_notes_say_which_path_ran_and_why(change, note):
    bridge = Bridge("cpu")
    usual = {"ids": torch.zeros(2, 3, dtype=torch.int64), "scores": torch.ones(2, 3), "hidden": 128}
    bridge.metadata(**usual | change, counts=[6], intermediate=8)
    (only,) = bridge.notes
    assert note in only


@pytest.mark.parametrize("native", [True, False])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"counts": [4, 4]}, "at most 6"),
        ({"counts": [7, -1]}, "none negative"),
        ({"counts": torch.tensor([6])}, "list of ints"),
        ({"counts": [5]}, "do not match"),
        ({"ids": torch.full((2, 3), 2**32)}, "expert id"),
        ({"ids": torch.full((2, 3), -2)}, "expert id"),
        ({"scales": torch.ones(2, 2, dtype=torch.int32)}, "4 scales, or 1 int32 carrier words"),
        ({"scales": torch.ones(2, 1, dtype=torch.int32), "hidden": 160}, "need 5 scales$"),
        ({"fp8": True}, "multiples of 128"),
        ({"intermediate": 0}, "positive"),
    ],
)
def test_refusals_name_their_cause(change, message, native):
    usual = {"ids": torch.zeros(2, 3, dtype=torch.int64), "counts": [6], "hidden": 128, "intermediate": 8}
    with pytest.raises((ValueError, TypeError), match=message):
        Bridge("cpu", native=native).metadata(scores=torch.ones(2, 3), **usual | change)
