"""Does it wait for the caller's CUDA stream, and make that stream wait for it?

Each input holds poison until a sleeping stream writes it, and each result is copied at once, with no host
synchronisation between. A missing wait on an event or a receive hook then reads the wrong bytes.
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from epgate.gates.core.case import Case, CaseBuilder
from epgate.gates.core.context import RankContext
from epgate.gates.core.driver import Instance, batch_of
from epgate.gates.inputs.sizes import at_most

DELAY_CYCLES = 60_000_000  # about 30 ms: far longer than the host needs to queue a call


def cases(builder: CaseBuilder) -> Iterator[Case]:
    yield builder.case("default stream", sizes=at_most(builder, 128), side=False, fill=False)
    yield builder.case("side stream", sizes=at_most(builder, 128), side=True, fill=False)
    yield builder.case("side stream, new tensors filled with NaN", sizes=at_most(builder, 128), side=True, fill=True)


def _late(tensor: Tensor, cycles: int) -> Tensor:
    staged = torch.full_like(tensor, float("nan"))
    torch.cuda._sleep(cycles)
    return staged.copy_(tensor)


class _Edge(torch.autograd.Function):
    """What goes into the subject comes late, and what comes out is read early; in backward too."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, cycles: int, inward: bool) -> Tensor:
        ctx.cycles, ctx.inward = cycles, inward
        return _late(tensor, cycles) if inward else tensor.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return grad.clone() if ctx.inward else _late(grad, ctx.cycles), None, None


class _Delayed:
    """A transport, as a caller whose stream lags behind its host sees it."""

    def __init__(self, subject: Any, cycles: int) -> None:
        self.subject, self.cycles = subject, cycles
        self.expert_ranks = getattr(subject, "expert_ranks", None)

    def dispatch(self, x: Tensor, expert_ids: Tensor, weights: Tensor) -> Any:
        # Wrong ids that are still legal, so that reading them early misroutes and does not trap.
        ids = torch.arange(expert_ids.shape[1], device=x.device).repeat(len(x), 1)
        x, weights = (self._edge(tensor, inward=True) for tensor in (x, weights))
        result = self.subject.dispatch(x, ids.copy_(expert_ids), weights)
        if not (isinstance(result, tuple | list) and result):
            return result
        return *map(self._early, result[:-1]), result[-1]

    def dropped(self, handle: Any) -> Any:
        return self.subject.dropped(handle)

    def combine(self, rows: Tensor, handle: Any) -> Any:
        return self._early(self.subject.combine(self._edge(rows, inward=True), handle))

    def _early(self, result: object) -> object:
        if isinstance(result, tuple):
            return tuple(self._early(part) for part in result)
        return self._edge(result, inward=False) if isinstance(result, Tensor) else result

    def _edge(self, tensor: Tensor, inward: bool) -> Any:
        return _Edge.apply(tensor, self.cycles, inward)  # type: ignore[no-untyped-call]


@contextmanager
def _filling() -> Iterator[None]:
    """Under deterministic algorithms `torch.empty` queues a fill, which another stream's writes may overtake."""
    before = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode("warn")
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(before)


def run(context: RankContext) -> None:
    subject = context.open()
    torch.cuda.synchronize(context.device)
    stream = torch.cuda.Stream(context.device) if context.params["side"] else torch.cuda.current_stream(context.device)
    # The first round has no delay: loading a kernel and growing the allocator wait for the whole device.
    late_ranks = (), range(context.world), (0,), range(1, context.world)
    with torch.cuda.stream(stream), _filling() if context.params["fill"] else nullcontext():
        for step, late in enumerate(late_ranks):
            context.check.step = step
            delayed = _Delayed(subject, DELAY_CYCLES if context.rank in late else 0)
            Instance(context, subject=delayed).call(batch_of(context.spec.reseeded(step), "noise"), wants=True).run()
            context.tick()
    torch.cuda.synchronize(context.device)
