"""Faults that are confined to one tile of 4 x 4 weights of one expert."""

from torch import Tensor

from epgate.subjects.faults import fault
from epgate.subjects.faults.experts_sound import Loop, LoopOnRanks
from epgate.subjects.faults.hooks import with_gradient
from epgate.subjects.faults.wgrad import WgradLoop

ROWS, COLUMNS = slice(-12, -8), slice(-8, -4)


class _OneTile(Loop):
    """The tile lies in the last expert's `projection`."""

    projection: str

    def holds_it(self, name: str) -> bool:
        return (name == "w_down") == (self.projection == "down")

    def tile(self, stack: Tensor, expert: int = -1) -> Tensor:
        matrix = stack[expert] if self.projection == "down" else stack[expert].chunk(2)[self.projection == "up"]
        return matrix[ROWS, COLUMNS]

    def misread(self, stack: Tensor) -> Tensor:
        """With the first expert's tile in its place. Gradients pass as though nothing had changed."""
        error = stack.new_zeros(stack.shape)
        self.tile(error).copy_((self.tile(stack, 0) - self.tile(stack)).detach())
        return stack + error


@fault("forward")
class GateTileMisread(_OneTile):
    """Reads one tile of one expert's gate weights from another expert."""

    projection = "gate"

    def read(self, name: str, stack: Tensor) -> Tensor:
        stack = super().read(name, stack)
        return self.misread(stack) if self.holds_it(name) else stack


@fault("forward")
class UpTileMisread(GateTileMisread):
    """Reads one tile of one expert's up weights from another expert."""

    projection = "up"


@fault("forward")
class DownTileMisread(GateTileMisread):
    """Reads one tile of one expert's down weights from another expert."""

    projection = "down"


@fault("forward")
class LayerTileMisread(LoopOnRanks, UpTileMisread):
    """On each rank, reads one tile of one expert's up weights from another expert."""


@fault("gradients")
class GateTileMisreadInBackward(_OneTile):
    """In backward alone, reads one tile of one expert's gate weights from another expert."""

    projection = "gate"

    def read(self, name: str, stack: Tensor) -> Tensor:
        stack = super().read(name, stack)
        if self.holds_it(name):
            self._holder = stack
        return stack

    def project(self, rows: Tensor, counts: list[int], stack: Tensor) -> Tensor:
        if stack is not self._holder:
            return super().project(rows, counts, stack)
        way_back = super().project(rows, counts, self.misread(stack).detach())
        return super().project(rows.detach(), counts, stack) + (way_back - way_back.detach())


@fault("gradients")
class UpTileMisreadInBackward(GateTileMisreadInBackward):
    """In backward alone, reads one tile of one expert's up weights from another expert."""

    projection = "up"


@fault("gradients")
class DownTileMisreadInBackward(GateTileMisreadInBackward):
    """In backward alone, reads one tile of one expert's down weights from another expert."""

    projection = "down"


@fault("gradients")
class GradientTileLost(_OneTile):
    """Leaves one tile of one expert's gate gradient zero."""

    projection = "gate"

    def read(self, name: str, stack: Tensor) -> Tensor:
        stack = super().read(name, stack)
        return with_gradient(stack, self._without_it) if self.holds_it(name) else stack

    def _without_it(self, grad: Tensor) -> Tensor:
        grad = grad.clone()
        self.tile(grad).zero_()
        return grad


@fault("accumulation")
class WgradTileLost(WgradLoop):
    """Adds nothing to one tile of one expert's slice."""

    def accumulate(self, grad_rows: Tensor, act_rows: Tensor, offsets: Tensor, out: Tensor) -> None:
        before = out[-1, ROWS, COLUMNS].clone()
        super().accumulate(grad_rows, act_rows, offsets, out)
        out[-1, ROWS, COLUMNS] = before
