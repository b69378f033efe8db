"""Sound `wgrad` subjects that differ in legal ways, and faults that each change one step of them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from epgate.subjects.faults import fault, sound
from epgate.subjects.kernels.arguments import require
from epgate.subjects.protocols import Geometry


@sound
class WgradLoop:
    """One FP32 product for each expert, added to its slice."""

    kind = "wgrad"

    def __init__(self, geometry: Geometry, device: torch.device) -> None:
        self.geometry = geometry
        self.shape = geometry.experts, geometry.hidden, geometry.intermediate

    def accumulate(self, grad_rows: Tensor, act_rows: Tensor, offsets: Tensor, out: Tensor) -> None:
        ends = self.ends(offsets, len(grad_rows))
        for matrix, start, end in zip(self.slices(self.buffer(out)), [0, *ends], ends, strict=False):
            self.add(matrix, *self.rows(grad_rows, act_rows, slice(start, end)))

    def buffer(self, out: Tensor) -> Tensor:
        require("out", out, torch.float32, self.shape)
        return out

    def slices(self, out: Tensor) -> Sequence[Tensor]:
        return out.unbind()

    def ends(self, offsets: Tensor, rows: int) -> list[int]:
        return offsets.tolist()

    def rows(self, grad_rows: Tensor, act_rows: Tensor, own: slice) -> tuple[Tensor, Tensor]:
        return grad_rows[own].float(), act_rows[own].float()

    def add(self, matrix: Tensor, grad: Tensor, act: Tensor) -> None:
        matrix += grad.T @ act


@sound
class WgradByTiles(WgradLoop):
    """Adds tiles of 48 rows straight into the buffer, the last first, and refuses a strided buffer."""

    def buffer(self, out: Tensor) -> Tensor:
        if not out.is_contiguous():
            raise ValueError("out must be contiguous")
        return super().buffer(out)

    def add(self, matrix: Tensor, grad: Tensor, act: Tensor) -> None:
        for start in reversed(range(0, len(grad), 48)):
            matrix.addmm_(grad[start : start + 48].T, act[start : start + 48])


@fault("accumulation")
class WgradOverwrites(WgradLoop):
    """Stores the gradient, where it should add it."""

    def add(self, matrix: Tensor, grad: Tensor, act: Tensor) -> None:
        if len(grad):
            matrix.copy_(grad.T @ act)


@fault("accumulation")
class WgradAddendRounded(WgradLoop):
    """Rounds the product to BF16 before adding it."""

    def add(self, matrix: Tensor, grad: Tensor, act: Tensor) -> None:
        matrix += (grad.T @ act).bfloat16()


@fault("accumulation")
class WgradClearsIdleExperts(WgradLoop):
    """Zeroes the slice of an expert with no rows, and loses what earlier microbatches put there."""

    def add(self, matrix: Tensor, grad: Tensor, act: Tensor) -> None:
        matrix.addmm_(grad.T, act, beta=bool(len(grad)))


@fault("accumulation")
class WgradWritesPastTheEnd(WgradLoop):
    """Stores one zero past the end of the buffer."""

    def buffer(self, out: Tensor) -> Tensor:
        end = out.storage_offset() + out.numel()
        out.new_empty(0).set_(out.untyped_storage())[end : end + 1] = 0
        return super().buffer(out)


@fault("shapes")
class WgradTakesTransposedBuffer(WgradLoop):
    """Checks only the buffer's size, and writes into an [E,I,H] one as though it were [E,H,I]."""

    def buffer(self, out: Tensor) -> Tensor:
        dense = out.is_contiguous() and out.shape == (self.shape[0], *self.shape[:0:-1])
        return super().buffer(out.view(self.shape) if dense else out)


@fault("shapes")
class WgradRefusesTooLate(WgradLoop):
    """Refuses a buffer of another shape, after it has begun to write."""

    def buffer(self, out: Tensor) -> Tensor:
        if out.shape != self.shape:
            out[0, 0] = 0
        return super().buffer(out)


@fault("shapes")
class WgradReshapesItsRows(WgradLoop):
    """Reshapes `act_rows` to [N,I], so transposed ones are taken."""

    def accumulate(self, grad_rows: Tensor, act_rows: Tensor, offsets: Tensor, out: Tensor) -> None:
        super().accumulate(grad_rows, act_rows.reshape(-1, self.geometry.intermediate), offsets, out)


@fault("shapes")
class WgradReadsOffsetsAsInt32(WgradLoop):
    """Reads the bytes of its offsets as int32, whatever their dtype."""

    def ends(self, offsets: Tensor, rows: int) -> list[int]:
        return super().ends(offsets.view(torch.int32) if offsets.element_size() == 4 else offsets, rows)


@fault("boundaries")
class WgradGuessesTheLayout(WgradLoop):
    """Tells [I,H] from [H,I] by shape, and so writes the transpose where H = I."""

    def add(self, matrix: Tensor, grad: Tensor, act: Tensor) -> None:
        super().add(matrix.T if len(matrix) == act.shape[1] else matrix, grad, act)


@fault("boundaries")
class WgradOffsetsInt16(WgradLoop):
    """Narrows the offsets to 16 bits."""

    def ends(self, offsets: Tensor, rows: int) -> list[int]:
        return super().ends(offsets % 2**16, rows)


@fault("rerun")
class WgradInArrivalOrder(WgradLoop):
    """Adds rows in an order that changes from call to call, as atomic additions do."""

    def add(self, matrix: Tensor, grad: Tensor, act: Tensor) -> None:
        order = torch.randperm(len(grad), device=grad.device)
        super().add(matrix, grad[order], act[order])


@fault("payload")
class WgradPadsWithRowZero(WgradLoop):
    """Pads each expert with a copy of row 0 against a zero gradient, which does not remove NaN."""

    def rows(self, grad_rows: Tensor, act_rows: Tensor, own: slice) -> tuple[Tensor, Tensor]:
        grad, act = super().rows(grad_rows, act_rows, own)
        return torch.cat([grad, torch.zeros_like(grad_rows[:1])]), torch.cat([act, act_rows[:1]])


@fault("right-or-refused")
class WgradReadsPastLastOffset(WgradLoop):
    """Gives the last expert every row to the end of the buffer, padding included."""

    def ends(self, offsets: Tensor, rows: int) -> list[int]:
        return [*super().ends(offsets, rows)[:-1], rows]


@fault("sequence")
class WgradKeepsItsFirstBuffer(WgradLoop):
    """Prepares its launch once, and goes on writing into the first buffer that it saw."""

    _first: Tensor | None = None

    def buffer(self, out: Tensor) -> Tensor:
        checked = super().buffer(out)
        if self._first is None:
            self._first = checked
        return self._first
