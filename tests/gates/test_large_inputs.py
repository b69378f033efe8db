"""What lets one path serve large cases, chunks and fingerprints, changes no verdict."""

from contextlib import suppress

import pytest
import torch

from epgate.gates.core import chunks
from epgate.gates.core.case import Case, RoutingSample
from epgate.gates.core.check import Checker
from epgate.gates.core.context import Abandoned
from epgate.gates.core.driver import run_case
from epgate.gates.core.snapshot import Snapshot
from epgate.subjects.faults.combine_memory import OneSlotDropped
from epgate.subjects.faults.combines import Combine, TreeSum
from epgate.subjects.faults.experts_sound import Loop, LoopOnRanks
from epgate.subjects.faults.tiles import DownTileMisreadInBackward, GradientTileLost, WgradTileLost
from epgate.subjects.faults.transports import PaddedAndShuffled
from epgate.subjects.faults.wgrad import WgradLoop
from epgate.subjects.protocols import Geometry
from epgate.subjects.redundant.subject import RedundantExperts

GEOMETRY = Geometry(hidden=24, experts=6, top_k=3, intermediate=16, max_tokens=31)


@pytest.fixture
def checked_in_chunks(context_of, monkeypatch):
    """The checker of one case, for each of several chunk sizes."""

    def run(subject, routing, values):
        for size in (2**20, 500, 100):
            monkeypatch.setitem(chunks.CHUNK, "cpu", size)
            monkeypatch.setitem(chunks.WEIGHT_CHUNK, "cpu", 5 * size)
            context = context_of(subject, Case("", GEOMETRY, RoutingSample(routing), {"values": values, "wants": True}))
            with suppress(Abandoned):
                run_case(context)
            yield context.check

    return run


@pytest.mark.parametrize("values", ["exact", "ordinary"])
@pytest.mark.parametrize("subject", [TreeSum, PaddedAndShuffled, Loop, LoopOnRanks, WgradLoop, RedundantExperts])
def test_inputs_and_the_count_of_comparisons_ignore_the_chunk_size(checked_in_chunks, subject, values):
    checks = list(checked_in_chunks(subject, "dropped-slots", values))
    assert [check.findings for check in checks] == [[]] * 3
    assert len({(check.digest, check.elements) for check in checks}) == 1


@pytest.mark.parametrize("subject", [OneSlotDropped, DownTileMisreadInBackward, GradientTileLost, WgradTileLost])
def test_a_fault_is_found_at_the_same_place_whatever_the_chunk_size(checked_in_chunks, subject):
    messages = [check.findings[0].message for check in checked_in_chunks(subject, "balanced", "exact")]
    assert len({message.partition(";")[0] for message in messages}) == 1


def flip_a_bit(rows):
    rows.view(torch.int16)[700, -1] ^= 1


def flip_two_signs(rows):
    rows[700, [1, 3]] *= -1


def exchange_two_columns(rows):
    rows[700, [0, 2]] = rows[700, [2, 0]]


def exchange_two_rows(rows):
    rows[[700, 701]] = rows[[701, 700]]


@pytest.mark.parametrize("width", [2048, 2051])
@pytest.mark.parametrize("change", [flip_a_bit, flip_two_signs, exchange_two_columns, exchange_two_rows])
def test_a_fingerprint_shows_the_row_that_changed(change, width):
    rows, check = torch.randn(1100, width, generator=torch.Generator().manual_seed(0)).bfloat16(), Checker(chunks.CPU)
    before = Snapshot(rows)
    assert not before.is_copy and check.same("combine", "x", Snapshot(rows.T.contiguous().T), before)
    change(rows)
    assert not check.same("combine", "x", Snapshot(rows), before)
    assert "differs in row 700" in check.findings[0].message


class WritesIntoItsRows(Combine):
    def sum(self, rows, slot_to_row, weights):
        out = super().sum(rows, slot_to_row, weights)
        flip_a_bit(rows)
        return out


def test_a_write_into_a_large_input_fails(context_of):
    run_case(
        context := context_of(WritesIntoItsRows, Case("", Geometry(2048, 4, 2, 8, 520), RoutingSample("balanced")))
    )
    (finding,) = context.check.findings
    assert "the input rows, changed by the call, differs in row 700" in finding.message
