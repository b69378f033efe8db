"""Checks that need ranks and that no gate asks.

The CPU runs them on the imitation, and CUDA on real DeepEP with all ranks on one GPU.
"""

from dataclasses import replace
from unittest import mock

import imitated
import imitation
import pytest
import torch
import torch.distributed as dist

from epgate.subjects import lifetime
from epgate.subjects.adapters.deepep import buffers, canonical, low_latency, normal
from epgate.subjects.adapters.deepep.link import Link
from epgate.subjects.bridge.scales import pack_scales, unpack_scales
from epgate.subjects.protocols import Geometry
from epgate.subjects.transports.all_to_all import AllToAll

GEOMETRY = Geometry(hidden=2048, experts=32, top_k=6, intermediate=32, max_tokens=7)


def same(a, b):
    return a.shape == b.shape and torch.equal(a.contiguous().view(torch.uint8), b.contiguous().view(torch.uint8))


class Checks:
    def __init__(self, device):
        self.device, self.group = torch.device(device), dist.group.WORLD
        self.rank, self.world = dist.get_rank(), dist.get_world_size()
        real = device == "cuda"
        self.Normal = normal.Normal if real else imitated.Normal
        self.Canonical = canonical.Canonical if real else imitated.Canonical
        self.LowLatency = low_latency.LowLatency if real else imitated.LowLatency

    def make(self, cls, geometry=GEOMETRY, **options):
        return cls(self.group, geometry, self.device, **options)

    def inputs(self, geometry=GEOMETRY):
        random = torch.Generator().manual_seed(self.rank)
        tokens = geometry.max_tokens
        x = torch.randn(tokens, geometry.hidden, generator=random).bfloat16()
        ids = torch.rand(tokens, geometry.experts, generator=random).argsort(dim=1)[:, : geometry.top_k].contiguous()
        ids[1, 2] = -1
        weights = torch.rand(tokens, geometry.top_k, generator=random)
        return x.to(self.device), ids.to(self.device), weights.to(self.device)

    def step(self, subject, geometry=GEOMETRY, backward=False):
        x, ids, weights = self.inputs(geometry)
        rows, experts, handle = subject.dispatch(x.requires_grad_(backward), ids, weights.requires_grad_(backward))
        out = subject.combine(rows * (1 + experts[:, None] / 8).bfloat16(), handle)
        return [out, *torch.autograd.grad(out, (x, weights), x.detach().flip(1))] if backward else [out]

    def check_canonical_equals_all_to_all(self):
        want = self.step(self.make(AllToAll), backward=True)
        for overlap in ("none", "event"):
            got = self.step(self.make(self.Canonical, overlap=overlap), backward=True)
            assert [same(*pair) for pair in zip(got, want, strict=True)] == [True] * 3
        assert not same(self.step(self.make(self.Normal))[0], want[0])

    def check_hidden_rows_cross_once_for_each_rank(self):
        x, ids, weights = self.inputs()
        ids[:] = torch.arange(GEOMETRY.top_k) % (GEOMETRY.experts // self.world)
        subject = self.make(self.Canonical)
        with mock.patch.object(Link, "dispatch", autospec=True, side_effect=Link.dispatch) as spy:
            rows, _, _ = subject.dispatch(x, ids, weights)
        assert [len(call.args[1]) for call in spy.call_args_list] == [len(x)]
        assert len(rows) == (self.world * ids.numel() if self.rank == 0 else 0)

    def check_a_bad_delivery_raises_on_every_rank(self):
        def rows_changed(change):
            names = ("rows", "scales", "local_ids")
            return lambda a: replace(a, **{n: change(getattr(a, n)) for n in names if getattr(a, n) is not None})

        spoilers = [
            rows_changed(lambda part: part[1:]),
            rows_changed(lambda part: part.flip(0)),
            rows_changed(lambda part: torch.cat([part[:1], part[:-1]])),
        ]
        in_dispatch = [
            lambda a: replace(a, local_ids=a.local_ids.roll(1, 1)),
            lambda a: replace(a, counts=[a.counts[0] + 1, *a.counts[1:]]),
        ]
        real = Link.dispatch
        # A step makes four calls: dispatch, combine, and the gradient of each.
        for call, spoil in [(0, s) for s in in_dispatch] + [(call, s) for call in range(4) for s in spoilers]:
            calls = iter(range(4))

            def dispatch(*args, calls=calls, call=call, spoil=spoil):
                arrival = real(*args)
                return spoil(arrival) if next(calls) == call and self.rank == 1 else arrival

            kinds = "labels|accounting|injectivity|coverage"
            with mock.patch.object(Link, "dispatch", dispatch), pytest.raises(ValueError, match=kinds):
                self.step(self.make(self.Canonical), backward=True)

    def check_scale_words_keep_every_byte_in_every_position(self):
        """Packed E8M0 scales travel as if they were floats, and some spell NaN or a subnormal."""

        def scales_of(rank):
            token, place = torch.arange(256)[:, None], torch.arange(224)
            each = (token + 37 * place + rank) % 256
            # Runs of one byte, and every pair of upper bytes over a small payload: signalling NaNs among them.
            runs = token.expand(256, 224)
            upper = torch.stack([torch.ones_like(each[:, :56]), 0 * each[:, :56], each[:, :56], runs[:, :56]], dim=2)
            return torch.cat([each, runs, upper.flatten(1)]).to(torch.uint8)

        assert all(len(position.unique()) == 256 for position in scales_of(self.rank).T)
        mine, link = pack_scales(scales_of(self.rank).to(self.device)), self.make(self.Normal).link
        data = torch.zeros(len(mine), 7168, dtype=torch.uint8, device=self.device).view(torch.float8_e4m3fn)
        everyone = torch.arange(self.world, device=self.device).repeat(len(mine), 1)
        for scales in (mine, mine.T.contiguous().T):
            arrived = link.dispatch(data, everyone, self.world, torch.ones_like(everyone).float(), scales).scales
            assert torch.equal(unpack_scales(arrived).cpu(), torch.cat([scales_of(r) for r in range(self.world)]))

    def check_what_would_trap_is_refused(self):
        for cls, sizes, named in [
            (self.Normal, {"hidden": 8192}, "max_width"),
            (self.Normal, {"hidden": 72}, "width_multiple"),
            (self.Normal, {"top_k": 33, "experts": 64}, "max_top_k"),
            (self.Canonical, {"experts": 129 * self.world}, "experts"),
            (self.Canonical, {"experts": 4 * self.world + 1}, "evenly"),
            (self.LowLatency, {"hidden": 1024}, "widths"),
            (self.LowLatency, {"top_k": 12}, "max_top_k"),
            (self.LowLatency, {"max_tokens": 512}, "max_tokens"),
        ]:
            with pytest.raises(ValueError, match=named):
                self.make(cls, replace(GEOMETRY, **sizes))
        with pytest.raises(ValueError, match="overlap"):
            self.make(self.Normal, overlap="hook")
        x, ids, weights = self.inputs()
        with pytest.raises(ValueError, match="twice"):
            self.make(self.LowLatency).dispatch(x, ids[:, :1].expand_as(ids), weights)
        link = self.make(self.Normal).link
        with pytest.raises(ValueError, match="16384 bytes"):
            link.dispatch(x.repeat(1, 4), ids, GEOMETRY.experts)
        widest = link.dispatch(x.new_ones(len(x), 8176), ids, GEOMETRY.experts).rows
        assert len(widest) and (widest == 1).all()

    def check_a_misaligned_input_is_copied(self):
        x, ids, weights = self.inputs()
        shifted = x.new_empty(x.numel() + 1)[1:].view_as(x).copy_(x)
        for cls in (self.Normal, self.Canonical, self.LowLatency):
            subject, outs = self.make(cls), []
            for given in (x, shifted):
                rows, _, handle = subject.dispatch(given, ids, weights)
                outs.append(subject.combine(rows, handle))
            assert same(*outs)

    def check_low_latency_shapes_share_and_outgrow_a_buffer(self):
        first = self.make(self.LowLatency)
        rows, experts, handle = first.dispatch(*self.inputs())
        for sizes in ({"experts": 16}, {"hidden": 4096, "max_tokens": 9}, {"experts": 256}, {"hidden": 2560}):
            geometry = replace(GEOMETRY, **sizes)
            want = self.step(self.make(AllToAll, geometry), geometry)[0]
            for overlap in ("none", "event", "hook"):
                assert same(self.step(self.make(self.LowLatency, geometry, overlap=overlap), geometry)[0], want)
        out = first.combine(rows * (1 + experts[:, None] / 8).bfloat16(), handle)
        assert same(out, self.step(self.make(AllToAll))[0])

    def check_a_prepared_low_latency_buffer_never_grows(self):
        lifetime.run_cleanups()
        buffers._RESERVED.clear()
        geometries = [GEOMETRY, replace(GEOMETRY, hidden=4096), replace(GEOMETRY, experts=64, max_tokens=2)]
        self.LowLatency.prepare_for(self.group, geometries, self.device)
        first, *others = (self.make(self.LowLatency, geometry).buffer for geometry in geometries)
        assert all(other is first for other in others)

    def check_buffers_are_shared_and_destroyed_once(self):
        lifetime.run_cleanups()
        subjects = [self.make(cls) for cls in (self.Normal, self.Canonical, self.LowLatency) * 2]
        assert len(lifetime.REGISTRY) == 2
        buffer = buffers.normal(subjects[0].package, self.group)
        before = [self.step(subject)[0] for subject in subjects[:3]]
        lifetime.run_cleanups()
        assert not buffer.alive if subjects[0].package is imitation else buffer.runtime is None
        assert all(same(self.step(subject)[0], out) for subject, out in zip(subjects[3:], before, strict=True))


def run_rank(rank, folder, device):
    checks = Checks(device)
    for name in [name for name in vars(Checks) if name.startswith("check_")]:
        getattr(checks, name)()
    lifetime.run_cleanups()
