"""Whatever `identify` finds can be declared, by the lines that it prints."""

import functools

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from epgate.gates.combine.diagnosis import lines_for
from epgate.gates.core.check import raw
from epgate.gates.identify.tokens import probing_tokens
from epgate.harness.identify.fit import fit
from epgate.harness.identify.outputs import Outputs
from epgate.harness.ranks.conformance import declaration_of
from epgate.oracles.combine import KNOWN, PROGRAMS, Known, Slots
from epgate.subjects.declaration import REDUCTIONS, SHORT_NAMES, Declaration
from epgate.subjects.faults.combines import Combine
from epgate.subjects.protocols import Geometry

HOMES = torch.arange(16) // 4


@functools.cache
def probes():
    tokens = probing_tokens(Geometry(8, 16, 4, 8, 24), 4, True, seed=0)
    return tokens, Slots(tokens.terms, tokens.weights, tokens.ids, HOMES[tokens.ids].masked_fill(tokens.ids < 0, -1))


def pasted(lines, base=Combine):
    exec("\n".join(lines), {}, attributes := {})
    return type("Mine", (base,), attributes)


def declared_program(lines):
    declared = declaration_of(pasted(lines), {})
    return Known(declared.reduction, not declared.limits.fp32_routing_weights)


def test_every_known_program_has_lines_that_declare_just_it():
    assert [declared_program(lines_for(program)) for program in KNOWN] == KNOWN
    assert sorted(REDUCTIONS) == sorted(["any_order", *PROGRAMS])
    assert [Declaration(kind="combine", reduction=name).reduction for name in SHORT_NAMES] == [*SHORT_NAMES.values()]


@settings(max_examples=6, derandomize=True, deadline=None, database=None)
@given(st.sampled_from(KNOWN))
def test_what_is_printed_reproduces_what_was_found(program):
    tokens, slots = probes()
    answers = Outputs((program(slots),), (0,), ())
    found = fit(tokens, answers, HOMES, Declaration(kind="transport"))
    assert lines_for(program) in found.declarations
    for lines in found.declarations:
        assert torch.equal(raw(declared_program(lines)(slots)), raw(answers.outputs[0]))


class Backwards(Combine):
    """A program with no short name, in plain PyTorch."""

    def sum(self, rows, slot_to_row, weights):
        terms = torch.cat([rows, rows.new_zeros(1, rows.shape[1])])[slot_to_row] * weights.bfloat16()[:, :, None]
        return sum(terms.flip(1).unbind(1), torch.zeros_like(terms[:, 0]))


def test_the_lines_that_a_failure_names_turn_it_into_a_pass(first_finding):
    lines = first_finding(Backwards, "row-order").partition("declare ")[2].split(". ")[0].split(" and ")
    assert declared_program(lines) == Known("bf16_products+bf16_sum+by_slot_reversed", narrows=True)
    assert first_finding(pasted(lines, Backwards), "row-order", "arithmetic") is None
