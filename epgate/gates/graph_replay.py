"""A combine captured in a CUDA graph must follow what its buffers hold at each replay, not what they held before."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from epgate.gates.batch import random_batch
from epgate.gates.combine_flight import CombineFlight
from epgate.gates.core.case import Case, CaseBuilder, InputSpec, RoutingSample
from epgate.gates.core.context import RankContext
from epgate.gates.flight import NAN, Flight
from epgate.gates.round_trip import fly


def cases(setting: CaseBuilder) -> Iterator[Case]:
    for hidden in sorted({setting.geometry.hidden, setting.width(7168)}):
        yield setting.case(f"H={hidden}", sizes={"hidden": hidden})


def run(trial: RankContext) -> None:
    # Slots go inactive and come back, so that neither a skipped slot nor a skipped token can be built in.
    full = [RoutingSample("balanced", number) for number in range(3)]
    dropped = (
        [RoutingSample("dropped-slots", number) for number in range(3)] if trial.declared.limits.inactive_slots else []
    )
    scene, graph = InputSpec(trial.case, 1, trial.seed, trial.declared), _Graph(trial)
    earlier: Flight | None = None
    for step, draw in enumerate([*dropped[:1], *full[:2], *dropped[1:], full[2]]):
        trial.check.step = step
        flight = CombineFlight(trial, graph, random_batch(scene.reseeded(step, replace(trial.case, draw=draw))))
        flight.earlier = earlier
        earlier = fly(flight)


class _Graph:
    """Captures the subject's first call, and answers every call by refilling its buffers and replaying."""

    def __init__(self, trial: RankContext) -> None:
        self.trial, self.subject = trial, trial.open()
        geometry, device = trial.geometry, trial.device
        shape = (geometry.max_tokens, geometry.top_k)
        self.rows = torch.empty((2 * shape[0] * shape[1] + 2, geometry.hidden), dtype=torch.bfloat16, device=device)
        self.slot_to_row = torch.empty(shape, dtype=torch.int64, device=device)
        self.weights = torch.empty(shape, dtype=torch.float32, device=device)
        self.graph: torch.cuda.CUDAGraph | None = None

    def combine(self, rows: Tensor, slot_to_row: Tensor, weights: Tensor) -> Any:
        # A flight's layout depends only on how many rows it has, so move them further on at each replay.
        shift = self.trial.check.step % (len(self.rows) - len(rows) + 1)
        self.rows.fill_(NAN)[shift : shift + len(rows)] = rows
        self.slot_to_row.copy_(torch.where(slot_to_row < 0, -1, slot_to_row + shift))
        self.weights.copy_(weights)
        self.graph = self.graph or self._capture()
        with self.trial.unchanged("combine", rows=self.rows, slot_to_row=self.slot_to_row, weights=self.weights):
            self.graph.replay()
            torch.cuda.synchronize()
        return self.out.clone() if isinstance(self.out, Tensor) else self.out

    def _capture(self) -> torch.cuda.CUDAGraph:
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            # Whatever it compiles or loads, it must do so now.
            self.subject.combine(self.rows, self.slot_to_row, self.weights)
            with torch.cuda.graph(graph, stream=stream):
                self.out = self.subject.combine(self.rows, self.slot_to_row, self.weights)
        return graph
