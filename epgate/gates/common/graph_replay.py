"""Does a CUDA graph of the subject follow what its buffers hold at each replay, not what they held at capture?"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from epgate.gates.core.call import Call
from epgate.gates.core.case import Case, CaseBuilder
from epgate.gates.core.context import RankContext
from epgate.gates.core.driver import Instance, batch_of, driver_of
from epgate.gates.inputs.routing import routes_of
from epgate.gates.inputs.scripted import FIXED


def cases(builder: CaseBuilder) -> Iterator[Case]:
    driver = driver_of(builder.declared.kind)
    yield builder.case(f"H={builder.geometry.hidden}", sizes=driver.sizes("graph-replay", builder), layout=FIXED)
    yield from driver.own_cases("graph-replay", builder)


class _Graphed:
    """Captures the first call of the subject's one method, and answers every call by refilling and replaying."""

    def __init__(self, context: RankContext) -> None:
        self._context, self._subject = context, context.open()
        self._graph: torch.cuda.CUDAGraph | None = None
        self.expert_ranks = getattr(self._subject, "expert_ranks", None)

    def __getattr__(self, method: str) -> Callable[..., Any]:
        def replay(*arguments: Tensor | None, **more: Tensor) -> Any:
            def function(*buffers: Tensor) -> Any:
                rest = iter(buffers)
                leading = [None if argument is None else next(rest) for argument in arguments]
                return getattr(self._subject, method)(*leading, **dict(zip(more, rest, strict=True)))

            return self._replay(function, (*(one for one in arguments if one is not None), *more.values()))

        return replay

    def _replay(self, function: Callable[..., Any], arguments: tuple[Tensor, ...]) -> Any:
        if self._graph is None:
            # The expert weights stay where they are, as in a server.
            self._buffers = [tensor if tensor.dim() == 3 else tensor.clone() for tensor in arguments]
            self._graph = self._capture(function)
        for buffer, tensor in zip(self._buffers, arguments, strict=True):
            if buffer is not tensor:
                buffer.copy_(tensor)
        with self._context.unchanged("combine", **{f"number {n + 1}": one for n, one in enumerate(self._buffers)}):
            self._graph.replay()
        return _copied(self._out)

    def _capture(self, function: Callable[..., Any]) -> torch.cuda.CUDAGraph:
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            function(*self._buffers)  # whatever it compiles or loads, it must do so now
            with torch.cuda.graph(graph, stream=stream):
                self._out = function(*self._buffers)
        torch.cuda.current_stream().wait_stream(stream)
        return graph


def _copied(result: Any) -> Any:
    if isinstance(result, tuple | list):
        return tuple(map(_copied, result))
    return result.clone() if isinstance(result, Tensor) else result


def run(context: RankContext) -> None:
    instance, spec = Instance(context, subject=_Graphed(context)), context.spec
    # Slots go inactive and come back, so that neither a skipped slot nor a skipped token can be built in.
    full = [("balanced", 0), ("hot-expert", 0), ("skewed", 1)]
    dropped = [("dropped-slots", number) for number in range(3)] if spec.declared.limits.inactive_slots else []
    batch, earlier = batch_of(spec), list[Call[Any]]()
    for context.check.step, routing in enumerate([*dropped[:1], *full[:2], *dropped[1:], full[2]]):
        batch = list(batch.variants())[2].with_ids(routes_of(spec.routed(*routing)).ids)
        call = instance.call(batch, after=earlier[0] if earlier else None)
        call.earlier = earlier[-1] if earlier else None
        earlier.append(call.run())
        context.tick()
