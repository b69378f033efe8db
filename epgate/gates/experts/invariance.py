"""Are a token's bytes the same whatever its neighbours, position, batch size, rank and world?"""

import hashlib
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from epgate.gates.core.case import Case, CaseBuilder
from epgate.gates.core.check import raw
from epgate.gates.core.context import RankContext
from epgate.gates.experts.bench import Bench, Call
from epgate.gates.experts.problem import Problem
from epgate.gates.experts.sizes import own_case
from epgate.gates.experts.touchy import touchy_problem
from epgate.gates.routing import Ints

POOL = 48  # distinct tokens; every batch is drawn from them
ALONE = 12  # of them are also sent one at a time, as in decoding
MOST = {"experts": 1030, "layer": 130}  # tokens on a rank
# Rows of an expert: round the sizes at which GEMMs change kernel or tile.
ROWS = (2, 3, 4, 5, 8, 9, 16, 17, 32, 33, 64, 65, 128, 129, 257, 513, 1025)
FILLERS = (float("nan"), float("inf"), 2.0**40, 0.0)
ADVICE = (
    "A library GEMM does this, since it picks its kernel by the number of rows. "
    'If bytes may depend on the batch, declare limits = {"batch_invariant": False}'
)


def cases(setting: CaseBuilder) -> Iterator[Case]:
    declared = setting.declared
    case = own_case(setting, "one pool of tokens in many batches", sizes={"max_tokens": MOST[declared.kind]})
    across = declared.kind == "layer" and declared.limits.world_invariant and declared.reduction != "rank_partials"
    yield replace(case, across_worlds=across and not case.params["note"])


class _Pool:
    def __init__(self, bench: Bench) -> None:
        self.bench, self.size = bench, min(POOL, bench.geometry.max_tokens)
        self.problem = touchy_problem(bench.geometry, self.size, bench.trial.seed)
        self.first = Call(bench, self.batch([np.arange(self.size)] * bench.world))
        self.reference = self.output(bench, self.first).cpu().clone()

    def batch(self, by_rank: list[Ints]) -> Problem:
        return self.problem.subset(np.concatenate(by_rank), np.array([len(tokens) for tokens in by_rank]))

    @torch.no_grad()
    def output(self, bench: Bench, call: Call) -> Tensor:
        return bench.forward(*call.inputs.values())

    def compare(self, how: str, by_rank: list[Ints], filler: float | None = None, bench: Bench | None = None) -> None:
        bench, problem = bench or self.bench, self.batch(by_rank)
        real = np.ones(len(problem.x), bool)
        if filler is not None:
            real[::2] = False
            problem.x[::2] = filler
            if bench.trial.declared.limits.inactive_slots:
                problem.routes.ids[::6] = -1
        call = Call(bench, problem, share=self.first)
        places = np.flatnonzero(real[call.span])
        tokens = by_rank[bench.rank][places]
        bench.check.bits(
            "experts",
            f"the output {how}, against the same token's in a batch of {self.size},",
            self.output(bench, call).cpu()[places],
            self.reference[tokens],
            lambda at: f"token {places[at[0]]}, column {at[1]}",
            explain=lambda _: ADVICE,
        )
        bench.trial.tick()


def run(trial: RankContext) -> None:
    bench, rng = Bench(trial), np.random.default_rng([trial.seed, 17])
    pool, world, most = _Pool(bench), bench.world, trial.geometry.max_tokens
    trial.check.output(pool.reference)
    trial.facts["the same tokens' output"] = hashlib.sha256(raw(pool.reference).numpy().tobytes()).hexdigest()

    def drawn(among: Ints, count: int) -> list[Ints]:
        """`count` tokens in the world, from a rank that changes from batch to batch."""
        parts = np.array_split(np.resize(rng.permutation(among), count), world)
        return [parts[at] for at in rng.permutation(world)]

    everyone = np.arange(pool.size)
    pool.compare("in another order", drawn(everyone, pool.size * world))
    for token in range(min(ALONE, pool.size)):
        pool.compare("alone", drawn(everyone[token : token + 1], 1))
    for rows in ROWS:
        if rows <= most * world:
            pool.compare(f"with {rows} rows for each of its experts", drawn(everyone[::2], rows))
    for count in (2, 7, 19, 100):
        if count <= most * world:
            pool.compare(f"in a batch of {count}", drawn(everyone, count))
    for filler in FILLERS:
        pool.compare(f"between rows of {filler:g}", drawn(everyone, min(2 * pool.size, most * world)), filler)
    trial.close(bench.subject)
    smaller = Bench(trial, trial.open(replace(trial.geometry, max_tokens=pool.size)))
    pool.compare(f"with max_tokens {pool.size} and not {most}", drawn(everyone, pool.size * world), bench=smaller)
