"""Compares a subject's outputs with those of every known program."""

from dataclasses import replace

import torch
from torch import Tensor

from epgate.gates.combine.diagnosis import lines_for
from epgate.gates.identify.tokens import Tokens, widened
from epgate.harness.identify.outputs import Outputs
from epgate.harness.identify.results import Arithmetic, Nearest
from epgate.oracles.combine import KNOWN, PROGRAMS, Known, Slots, narrowed
from epgate.oracles.token_rows import summed_on_ranks
from epgate.subjects.declaration import TOKEN_ROWS, Declaration

_SAMPLE = 7  # one token in this many rules out nearly every program, at that share of the cost


def fit(tokens: Tokens, answers: Outputs, homes: Tensor, declared: Declaration) -> Arithmetic:
    """The known programs that give these outputs. `homes` [E] is the rank of each expert."""
    ranks = torch.cat([homes, torch.tensor([-1])])[tokens.ids]
    every, narrows = Slots(tokens.terms, tokens.weights, tokens.ids, ranks), not declared.limits.fp32_routing_weights
    candidates = KNOWN
    if TOKEN_ROWS in declared.features:  # it has delivered the declared weights, and only adds what the experts made
        every = summed_on_ranks(replace(every, weights=narrowed(every.weights)) if narrows else every)
        candidates = [program for program in KNOWN if program.narrows == narrows]

    def misses(program: Known, step: int = 1, asked: Outputs = answers) -> int:
        slots = Slots(every.terms[::step], every.weights[::step], every.ids[::step], every.ranks[::step])
        some = Outputs(tuple(output[::step] for output in asked.outputs), asked.ranks, ())
        return int(some.differ_from(widened(program(slots), asked.outputs[0].shape[1])).sum())

    # Where all experts are on one rank, rank order is only a second name for slot order.
    candidates = [it for it in candidates if homes.any() or not it.reduction.endswith("by_rank")]
    fits = [program for program in candidates if not misses(program, _SAMPLE) and not misses(program)]
    nearest = None
    if not fits:
        first = Outputs(answers.outputs[:1], answers.ranks[:1], ())
        counts = [misses(program, asked=first) for program in candidates]
        best = candidates[counts.index(min(counts))]
        nearest = Nearest(str(best), min(counts), lines_for(best))
    return Arithmetic(
        elements=answers.outputs[0].numel(),
        programs=[str(program) for program in fits],
        reductions=[program.reduction for program in fits if not program.narrows],
        declarations=[lines_for(program) for program in fits],
        as_declared=not misses(Known(declared.reduction, narrows)) if declared.reduction in PROGRAMS else None,
        varies_with=list(answers.varies_with),
        nearest=nearest,
    )
