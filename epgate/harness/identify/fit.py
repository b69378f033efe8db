"""Compares a subject's outputs with those of every known program."""

import torch
from torch import Tensor

from epgate.gates.identify.tokens import Tokens, widened
from epgate.harness.identify.outputs import Outputs
from epgate.harness.identify.results import Arithmetic, Nearest
from epgate.oracles.combine import KNOWN, PROGRAMS, Chain, Program, Slots

_SAMPLE = 7  # one token in this many rules out nearly every program, at that share of the cost


def fit(tokens: Tokens, answers: Outputs, homes: Tensor, declared: str) -> Arithmetic:
    """The known programs that give these outputs. `homes` [E] is the rank of each expert."""
    ranks = torch.cat([homes, torch.tensor([-1])])[tokens.ids]

    def misses(program: Program, step: int = 1, asked: Outputs = answers) -> int:
        slots = Slots(tokens.terms[::step], tokens.weights[::step], tokens.ids[::step], ranks[::step])
        some = Outputs(tuple(output[::step] for output in asked.outputs), asked.ranks, ())
        return int(some.differ_from(widened(program(slots), asked.outputs[0].shape[1])).sum())

    # Where all experts are on one rank, rank order is only a second name for slot order.
    candidates = [it for it in KNOWN if homes.any() or not (isinstance(it, Chain) and it.order == "ascending rank")]
    fits = [program for program in candidates if not misses(program, _SAMPLE) and not misses(program)]
    nearest = None
    if not fits:
        first = Outputs(answers.outputs[:1], answers.ranks[:1], ())
        counts = [misses(program, asked=first) for program in candidates]
        nearest = Nearest(str(candidates[counts.index(min(counts))]), min(counts))
    return Arithmetic(
        elements=answers.outputs[0].numel(),
        programs=[str(program) for program in fits],
        reductions=[name for name, program in PROGRAMS.items() if program in fits],
        as_declared=not misses(PROGRAMS[declared]) if declared in PROGRAMS else None,
        varies_with=list(answers.varies_with),
        nearest=nearest,
    )
