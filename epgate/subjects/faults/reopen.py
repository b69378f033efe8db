"""Instances that share what each should have for itself."""

from typing import Any, ClassVar

import torch
from torch import Tensor

from epgate.subjects.faults import fault
from epgate.subjects.faults.experts_sound import Loop, LoopOnRanks
from epgate.subjects.faults.wgrad import WgradLoop
from epgate.subjects.protocols import Geometry
from epgate.subjects.redundant.adapter import Layer
from epgate.subjects.redundant.buffer import Layout
from epgate.subjects.redundant.subject import RedundantExperts


@fault("reopen")
class WeightsCachedForAll(Loop):
    """Keeps its converted weights on the class until the next one is built, so an older layer runs a newer one's."""

    _converted: ClassVar[dict[str, Tensor]] = {}

    def __init__(self, geometry: Geometry, device: torch.device) -> None:
        super().__init__(geometry, device)
        self._own: dict[str, Tensor] = {}
        WeightsCachedForAll._converted = self._own

    def read(self, name: str, stack: Tensor) -> Tensor:
        self._own[name] = super().read(name, stack)
        return self._converted.get(name, self._own[name])


@fault("reopen")
class LayerWeightsCachedForAll(LoopOnRanks, WeightsCachedForAll):
    """Keeps its converted weights on the class, so an older layer runs a newer one's."""


@fault("reopen")
class WgradWorkspaceFreedByAnother(WgradLoop):
    """Shares one workspace among instances, and adds nothing once any of them has closed it."""

    _workspace: ClassVar[set[str]] = set()

    def __init__(self, geometry: Geometry, device: torch.device) -> None:
        super().__init__(geometry, device)
        self._workspace.add("allocated")

    def add(self, matrix: Tensor, grad: Tensor, act: Tensor) -> None:
        if self._workspace:
            super().add(matrix, grad, act)

    def close(self) -> None:
        self._workspace.clear()


@fault("reopen")
class SlotsUnmappedByAnother(RedundantExperts):
    """Maps the peers' weights once for all instances, and prefetches nothing once any of them has closed."""

    _mapping: ClassVar[set[str]] = set()

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._mapping.add("mapped")

    def fetch(self, layer: Layer, layout: Layout) -> None:
        if self._mapping:
            super().fetch(layer, layout)
        self._resident = layout

    def close(self) -> None:
        self._mapping.clear()
        super().close()
