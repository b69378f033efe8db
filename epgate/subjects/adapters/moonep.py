"""The subject `moonep`: the redundant-expert adapter over MoonEP's own buffer, in either generation of its API.

Generation 1 takes `B`, and weights and gradients of E+B rows. Generation 2 fixes B at E/R, has 2·E/R groups, and
takes a rank's own experts beside a pool of every rank's slots.
"""

import inspect
import math
import os
from dataclasses import dataclass
from importlib import import_module
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

from epgate.subjects.protocols import Geometry, round_up
from epgate.subjects.redundant.adapter import Adapter
from epgate.subjects.redundant.buffer import Buffer, Expert, Layout, Rows, Storage
from epgate.subjects.transports.peers import Peers

TILE = 128  # the prefetch and gradient kernels take whole tiles in both dimensions


def generation(library: Any) -> int:
    """Read from the signatures: upstream's version number does not tell them apart."""
    takes_slots = "B" in inspect.signature(library.Buffer).parameters
    keywords = inspect.signature(library.Buffer.prefetch_weight).parameters
    if takes_slots and "full_gate_weight" in keywords:
        return 1
    if not takes_slots and {"local_gate_weight", "gate_prefetch_buffer"} <= keywords.keys():
        return 2
    raise NotImplementedError(f"{library.__name__}.Buffer has neither of the two known APIs")


@dataclass(frozen=True)
class _Sent:
    plan: Any
    tokens: int
    weights: Tensor  # FP32 [NvS]
    real: Tensor  # bool [NvS]; padding and the tail are not


class _Moon:
    """What the generations share: moving tokens."""

    def __init__(self, library: Any, peers: Peers, geometry: Geometry, slots: int, padding: int, **more: int) -> None:
        self.library, self.peers, self.geometry, self.slots, self.padding = library, peers, geometry, slots, padding
        self.local = geometry.experts // peers.world
        self.own = slice(peers.rank * self.local, (peers.rank + 1) * self.local)
        wide = round_up(geometry.intermediate, TILE)
        self.shapes = ((wide, geometry.hidden), (wide, geometry.hidden), (geometry.hidden, wide))
        self.pools: dict[torch.dtype, Expert] = {}  # [R,B,...], shared by all layers
        # Last, so that nothing can fail between this allocation and its registration.
        self.native = library.Buffer(
            S=geometry.max_tokens,
            H=geometry.hidden,
            K=geometry.top_k,
            E=geometry.experts,
            num_ep_ranks=peers.world,
            token_padding=padding,
            group=peers.group,
            explicitly_destroy=True,
            **more,
        )

    def dispatch(
        self, x: Tensor, expert_ids: Tensor, weights: Tensor, problem: Exception | None
    ) -> tuple[Tensor, Layout]:
        if problem is None and (expert_ids < 0).any():
            problem = NotImplementedError("MoonEP has no inactive slots, but expert_ids holds -1")
        needs = problem is None and torch.is_grad_enabled() and (x.requires_grad or weights.requires_grad)
        # Backward is collective, so a rank whose own inputs need no gradient still takes part.
        anchor = torch.empty(0, device=self.peers.device)
        anchor.requires_grad_(self.peers.agree("MoonEP dispatch", problem, flag=needs).flagged)
        # Every rank must send exactly S tokens. The fillers are zero rows of weight 0 for this rank's own experts.
        missing, top_k = self.geometry.max_tokens - len(x), self.geometry.top_k
        fillers = torch.arange(missing * top_k, device=x.device).view(missing, top_k) % self.local + self.own.start
        ids = torch.cat([expert_ids, fillers]).contiguous()
        counts = ids.flatten().bincount(minlength=self.geometry.experts)
        full = [torch.cat([part, part.new_zeros(missing, part.shape[1])]).contiguous() for part in (x, weights)]
        made: list[Any] = []
        rows, row_weights = _Dispatch.apply(*full, anchor, self, ids.int(), counts.int(), made)  # type: ignore[no-untyped-call]
        ends, plan = made[0].tolist(), made[1]
        real = torch.arange(len(rows)) < ends[-1]
        for start, count in plan.zero_fill_ranges.tolist():
            real[start : start + count] = False
        sent = _Sent(plan, len(x), row_weights, real.to(rows.device))
        return rows, Layout(self.all_groups(ends), plan.experts_to_copy[self.peers.rank].tolist(), sent)

    def combine(self, rows: Tensor, layout: Layout | None, problem: Exception | None) -> Tensor:
        self.peers.agree("MoonEP combine", problem)
        sent: _Sent = cast(Layout, layout).native
        # MoonEP only sums. Rows that are not real are undefined, and must stay out of the gradients too.
        weighted = rows.where(sent.real[:, None], 0).float() * sent.weights.where(sent.real, 0)[:, None]
        out: Tensor = _Combine.apply(weighted.bfloat16().contiguous(), self, sent.plan)  # type: ignore[no-untyped-call]
        return out[: sent.tokens]

    def destroy(self) -> None:
        self.native.destroy()
        self.pools.clear()

    def all_groups(self, ends: list[int]) -> list[int]:
        return ends

    def zeros(self, dtype: torch.dtype, *leading: int) -> Expert:
        return Expert(*(torch.zeros(*leading, *shape, dtype=dtype, device=self.peers.device) for shape in self.shapes))

    def trimmed(self, parts: Expert, rows: slice | int) -> Expert:
        """Views of these rows without the zeros that round I up to a whole tile."""
        gate, up, down = (part[rows] for part in parts)
        size = self.geometry.intermediate
        return Expert(gate[:, :size], up[:, :size], down[:, :, :size])

    def sharded(self, own: Expert, pool: Expert) -> Rows:
        rows: Rows = [None] * self.geometry.experts
        rows[self.own] = own.rows()
        return [*rows, *self.trimmed(pool, self.peers.rank).rows()]


class _First(_Moon):
    """Upstream has no public call that maps E+B rows across ranks. As in its own end-to-end test, the tensors here
    are plain: source rows are replicated, and the reduce buffer is gathered."""

    def place(self, home: Expert, trainable: bool) -> Storage:
        experts = self.geometry.experts
        if trainable and self.slots < self.local:
            raise NotImplementedError(f"MoonEP trains only with E/R={self.local} slots, not {self.slots}")
        full = self.zeros(torch.bfloat16, experts + self.slots)
        own = _filled(self.trimmed(full, self.own), home)
        for part in full:
            self._gather(part[:experts].unflatten(0, (self.peers.world, self.local)))
        weights: Rows = [*self.trimmed(full, slice(None)).rows()]
        if not trainable:
            return Storage(own, weights, None, (full, None))
        if torch.float32 not in self.pools:
            self.pools[torch.float32] = self.zeros(torch.float32, self.peers.world, self.slots)
        grads = self.zeros(torch.float32, experts + self.slots)
        grad_rows = self.sharded(self.trimmed(grads, self.own), self.pools[torch.float32])
        return Storage(own, weights, grad_rows, (full, grads))

    def prefetch(self, storage: Storage, layout: Layout) -> None:
        self.native.prefetch_weight(plan=layout.native.plan, **_named("full_{}_weight", storage.native[0]))

    def reduce_grad(self, storage: Storage, layout: Layout) -> None:
        pool = self.pools[torch.float32]
        for part in pool:
            self._gather(part)
        self.native.reduce_grad(
            plan=layout.native.plan, **_named("full_{}_grad", storage.native[1]), **_named("{}_reduce_buffer", pool)
        )

    def _gather(self, by_rank: Tensor) -> None:
        dist.all_gather(list(by_rank.unbind()), by_rank[self.peers.rank].clone(), self.peers.group)


class _Second(_Moon):
    def place(self, home: Expert, trainable: bool) -> Storage:
        local, every = self.zeros(torch.bfloat16, self.local), slice(None)
        own = _filled(self.trimmed(local, every), home)
        weights = self.sharded(own, self._pool(torch.bfloat16))
        if not trainable:
            return Storage(own, weights, None, (local, None))
        grads = self.zeros(torch.float32, self.local)
        grad_rows = self.sharded(self.trimmed(grads, every), self._pool(torch.float32))
        return Storage(own, weights, grad_rows, (local, grads))

    def prefetch(self, storage: Storage, layout: Layout) -> None:
        self._fence()  # homes push into their peers' slots, which nobody may still be reading
        self.native.prefetch_weight(
            plan=layout.native.plan,
            **_named("local_{}_weight", storage.native[0]),
            **_named("{}_prefetch_buffer", self.pools[torch.bfloat16]),
        )

    def reduce_grad(self, storage: Storage, layout: Layout) -> None:
        self._fence()  # upstream leaves it to the caller that every rank has written its slots
        self.native.reduce_grad(
            plan=layout.native.plan,
            **_named("local_{}_grad", storage.native[1]),
            **_named("{}_reduce_buffer", self.pools[torch.float32]),
        )

    def all_groups(self, ends: list[int]) -> list[int]:
        """2L groups, home experts and then slots, as E+B groups of which the other ranks' are empty."""
        home, slots = ends[: self.local], ends[self.local :]
        return [0] * self.own.start + home + home[-1:] * (self.geometry.experts - self.own.stop) + slots

    def _pool(self, dtype: torch.dtype) -> Expert:
        """Every rank's slots in memory that all ranks map. A rank's chunk is padded to the mapping's granularity."""
        if dtype not in self.pools:
            memory, peers, parts = self.library.buffer, self.peers, []
            for shape in self.shapes:
                chunk = memory.pad_to_granularity(self.slots * math.prod(shape) * dtype.itemsize) // dtype.itemsize
                flat = memory.create_nvl_dist_tensor([chunk], dtype, peers.rank, peers.world, group=peers.group)
                sizes, strides = (peers.world, self.slots, *shape), (chunk, math.prod(shape), shape[1], 1)
                parts.append(flat.as_strided(sizes, strides))
                parts[-1][peers.rank].zero_()
            self.pools[dtype] = Expert(*parts)
        return self.pools[dtype]

    def _fence(self) -> None:
        if self.peers.device.type == "cuda":
            torch.cuda.synchronize(self.peers.device)
        self.peers.agree("MoonEP fence")


def _named(pattern: str, parts: Expert) -> dict[str, Tensor]:
    return {pattern.format(name): part for name, part in parts._asdict().items()}


def _filled(parts: Expert, sources: Expert) -> Expert:
    return Expert(*(part.copy_(source) for part, source in zip(parts, sources, strict=True)))


class _Dispatch(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weights: Tensor, anchor: Tensor, moon: _Moon, ids: Tensor, counts: Tensor, made: list[Any]
    ) -> tuple[Tensor, Tensor]:
        rows, row_weights, cu_seqlens, plan = moon.native.dispatch(x, weights, ids, counts)
        made += [cu_seqlens, plan]
        ctx.moon, ctx.plan = moon, plan
        return rows, row_weights

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_rows: Tensor, d_row_weights: Tensor) -> tuple[Tensor | None, ...]:
        d_x, d_weights, _ = ctx.moon.native.combine(
            plan=ctx.plan, hidden_nvsh=d_rows.contiguous(), route_weights_nvs=d_row_weights.contiguous()
        )
        return d_x, d_weights, None, None, None, None, None


class _Combine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, moon: _Moon, plan: Any) -> Tensor:
        ctx.moon, ctx.plan = moon, plan
        return cast(Tensor, moon.native.combine(plan=plan, hidden_nvsh=rows)[0])

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.moon.native.dispatch(grad.contiguous(), plan=ctx.plan)[0], None, None


def open_buffer(library: Any, peers: Peers, geometry: Geometry, slots: int, padding: int) -> Buffer:
    local = geometry.experts // peers.world
    if geometry.hidden % TILE or geometry.top_k > 32 or geometry.experts * peers.world % 4:
        needs = f"hidden % {TILE} = 0, top_k <= 32 and experts x ranks % 4 = 0"
        raise ValueError(f"MoonEP needs {needs}, not {geometry} on {peers.world} ranks")
    if generation(library) == 1:
        return _First(library, peers, geometry, slots, padding, B=slots)
    if slots != local:
        raise NotImplementedError(f"this generation of MoonEP always has E/R={local} slots, not {slots}")
    return _Second(library, peers, geometry, slots, padding)


def _library() -> Any:
    import_module("moonep.buffer")
    return import_module("moonep")


def _has_fixed_slots() -> bool:
    try:
        return generation(_library()) == 2
    except Exception:  # `unavailable` says why
        return False


class MoonEP(Adapter):
    """MoonEP rounds each product and each rank's partial sum, so a token's bytes depend on the plan."""

    default_padding = 128
    limits: dict[str, Any] = {
        "devices": ("cuda",),
        "inactive_slots": False,
        "batch_invariant": False,
        "fewer_slots": not _has_fixed_slots(),
        "width_multiple": TILE,
        "max_top_k": 32,
    }

    @staticmethod
    def unavailable(device: str, world: int, geometry: Geometry) -> str | None:
        needs = "MoonEP needs one GPU for each rank, joined by NVLink with multicast"
        if device != "cuda":
            return f"{needs}; the device is {device}"
        ranks_here = int(os.environ.get("LOCAL_WORLD_SIZE", world))
        if (gpus := torch.cuda.device_count()) < ranks_here or world < 2:
            return f"{needs}; there are {gpus} GPUs for {ranks_here} ranks"
        if ranks_here < world:
            return f"{needs}; only {ranks_here} of the {world} ranks are on this node"
        try:
            library = _library()
            generation(library)
            multicast = library.buffer.nvl_multicast_supported()
        except Exception as error:
            return f"moonep cannot be used: {type(error).__name__}: {error}"
        if world % 2:
            return "MoonEP needs experts x ranks to be a multiple of 4, which some gates break at an odd world"
        return None if multicast else f"{needs}; this GPU reports no multicast support"

    def allocate(self, slots: int, padding: int) -> Buffer:
        return open_buffer(_library(), self.peers, self.geometry, slots, padding)

    def receipt_notes(self) -> list[str]:
        return [f"MoonEP API generation {generation(_library())}"]
