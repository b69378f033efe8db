"""Are a token's bytes the same whatever its neighbours, position, batch size, rank and world?"""

import hashlib
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from epgate.gates.core.case import Case, CaseBuilder
from epgate.gates.core.check import NAN
from epgate.gates.core.chunks import Ints
from epgate.gates.core.context import RankContext
from epgate.gates.core.driver import Instance, batch_of, driver_of
from epgate.gates.core.snapshot import Snapshot
from epgate.gates.inputs.routing import routes_for
from epgate.gates.inputs.rows import INFINITY
from epgate.subjects.declaration import BY_RANK
from epgate.subjects.protocols import round_up

POOL = 48  # distinct tokens; every batch is drawn from them
ALONE = 12  # of them are also sent one at a time, as in decoding
# Rows of an expert: round the sizes at which GEMMs change kernel or tile.
ROWS = (2, 3, 4, 5, 8, 9, 16, 17, 32, 33, 64, 65, 128, 129, 257, 513, 1025)
TOKENS = (7, 33, 130)  # on each rank
FILLERS = (NAN, INFINITY, 2.0**40, 0.0)
ADVICE = 'If bytes may depend on the batch, declare limits = {"batch_invariant": False}'
OF_A_GEMM = "A library GEMM does this, since it picks its kernel by the number of rows. "


def cases(builder: CaseBuilder) -> Iterator[Case]:
    declared, driver = builder.declared, driver_of(builder.declared.kind)
    case = builder.case("one pool of tokens in many batches", sizes=driver.sizes("invariance", builder))
    # A transport has a gate of its own for that.
    across = declared.kind in ("layer", "redundant") and declared.limits.world_invariant
    yield replace(case, across_worlds=across and declared.reduction not in BY_RANK)


def publish(context: RankContext, out: Tensor) -> None:
    """For the supervisor to compare between ranks and worlds."""
    context.facts["the same tokens' output"] = hashlib.sha256(Snapshot(out).to_bytes()).hexdigest()[:16]


class _Pool:
    def __init__(self, instance: Instance) -> None:
        self.instance, self.size = instance, min(POOL, instance.geometry.max_tokens)
        spec = replace(instance.spec.routed("balanced"), world=1)  # the same at every world
        routes = routes_for(spec, np.array([self.size]))
        routes.ids[::2] = routes.ids[0]
        self.tokens = replace(batch_of(spec, "sensitive", routes), literal=True)
        everyone = np.tile(np.arange(self.size), instance.world), np.full(instance.world, self.size)
        self.first = instance.call(self.tokens.take(*everyone)).run()
        self.reference = self.first.answer.clone()

    def compare(
        self, how: str, by_rank: list[Ints], filler: float | None = None, other: Instance | None = None
    ) -> None:
        instance, context = other or self.instance, self.instance.context
        batch = self.tokens.take(np.concatenate(by_rank), np.array([len(tokens) for tokens in by_rank]))
        real = np.ones(len(batch.weights), bool)
        if filler is not None:
            real[::2] = False
            batch = batch.filled(torch.from_numpy(~real), filler, instance.geometry.hidden)
            if context.declared.limits.inactive_slots:
                batch.routes.ids[::6] = -1
        context.check.step += 1
        call = instance.call(batch, after=self.first)
        call.inspect = False
        places = np.flatnonzero(real[call.run(oracle=False).span])
        context.check.bits(
            call.stage,
            f"the output {how}, against the same token's in a batch of {self.size},",
            call.answer[places],
            self.reference[by_rank[instance.rank][places]],
            lambda at: f"token {places[at[0]]}, column {at[1]}",
            explain=lambda _: OF_A_GEMM * instance.driver.has_experts + ADVICE,
        )
        context.tick()


def run(context: RankContext) -> None:
    instance, rng = Instance(context), np.random.default_rng([context.seed, 17])
    pool, world = _Pool(instance), instance.world
    everyone, most = np.arange(pool.size), context.geometry.max_tokens
    publish(context, pool.reference)

    def drawn(among: Ints, count: int) -> list[Ints]:
        """`count` tokens in the world, from a rank that changes from batch to batch."""
        count = count if context.declared.limits.unequal_tokens else round_up(count, world)
        parts = np.array_split(np.resize(rng.permutation(among), count), world)
        return [parts[at] for at in rng.permutation(world)]

    pool.compare("in another order", drawn(everyone, pool.size * world))
    for token in range(min(ALONE if instance.driver.has_experts else 2, pool.size)):
        pool.compare("alone", drawn(everyone[token : token + 1], 1))
    for rows in ROWS if instance.driver.has_experts else (7 * world,):
        if rows <= most * world:
            pool.compare(f"with {rows} rows for each of its experts", drawn(everyone[::2], rows))
    for count in sorted({2, 19, *(tokens * world for tokens in (1, *TOKENS, most))}):
        if count <= most * world:
            pool.compare(f"in a batch of {count}", drawn(everyone, count))
    for filler in FILLERS:
        pool.compare(f"between rows of {filler:g}", drawn(everyone, min(2 * pool.size, most * world)), filler)
    pool.first.judge(oracle=False)
    instance.close()
    options = instance.driver.other_options(context.declared)
    other = Instance(context, replace(context.geometry, max_tokens=pool.size), **options)
    how = ", ".join([f"with max_tokens {pool.size} and not {most}", *(f"{n}={value}" for n, value in options.items())])
    for among in (everyone, everyone[::2]):
        pool.compare(how, drawn(among, pool.size * world), other=other)
