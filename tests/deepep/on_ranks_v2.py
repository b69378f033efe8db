"""The V2 adapters on ranks: the gates in every mode, and checks that no gate asks.

The CPU runs them on the imitation, and CUDA on real DeepEP with all ranks on one GPU.
"""

import importlib
from dataclasses import replace
from unittest import mock

import imitated
import imitation_v2
import pytest
import torch
import torch.distributed as dist
from on_ranks import Checks as ChecksOnRanks
from on_ranks import same

from epgate.gates.core.case import CaseBuilder
from epgate.gates.core.context import RankContext
from epgate.harness.ranks.conformance import declaration_of
from epgate.subjects import lifetime
from epgate.subjects.adapters.deepep.v2 import canonical, native
from epgate.subjects.adapters.deepep.v2.link import Link
from epgate.subjects.protocols import Geometry
from epgate.subjects.transports.all_to_all import AllToAll

GEOMETRY = Geometry(hidden=512, experts=16, top_k=6, intermediate=32, max_tokens=5)
UNUSUAL = {"cpu_sync": False, "deterministic": True, "overlap": "event"}
MODES = [
    ("V2", {}),
    ("V2", UNUSUAL),
    ("V2FP8", {}),
    ("V2UE8M0", UNUSUAL),
    ("Expanded", {}),
    ("Expanded", {**UNUSUAL, "alignment": 4}),
    ("ExpandedFP8", {"alignment": 4}),
    ("SingleReduction", {}),
    ("V2Canonical", {"overlap": "event"}),
]


class Checks(ChecksOnRanks):
    def subject(self, name):
        if self.device.type == "cpu":
            return getattr(imitated, name)
        return canonical.Canonical if name == "V2Canonical" else getattr(native, name)

    def findings(self, subject, options, module, routing, *labels):
        gate, declared = importlib.import_module(f"epgate.gates.{module}"), declaration_of(subject, options)
        cases = [*gate.cases(CaseBuilder(GEOMETRY, self.world, self.device.type, declared, routing))]
        found = []
        for label in labels:
            case = next(case for case in cases if case.label == label)
            where = self.rank, self.world, self.device, self.group
            context = RankContext(case, 1, *where, declared, subject, options, lambda: None)
            gate.run(context)
            assert context.check.elements or routing == "dropped-slots"
            found += context.check.findings
        return found

    def check_every_mode_is_its_declared_program(self):
        for name, options in MODES:
            subject = self.subject(name)
            found = self.findings(subject, options, "combine.arithmetic", "balanced", "cancelling", "tiny")
            found += self.findings(subject, options, "combine.gradients", "dropped-slots", "draw 1")
            found += self.findings(subject, options, "combine.gradients", "starved-rank", "draw 0")
            assert not found, (name, options, found[0])

    def check_gradients_follow_the_order_of_a_recompute(self):
        for name in ("V2", "Expanded"):
            assert not self.findings(self.subject(name), {}, "common.microbatches", "balanced", "activation recompute")

    def check_v1s_program_is_refuted(self):
        mistaken = type("Mistaken", (self.subject("V2"),), {"reduction": "rank_partials"})
        assert self.findings(mistaken, {}, "combine.arithmetic", "balanced", "cancelling")

    def check_canonical_equals_all_to_all(self):
        for geometry in (GEOMETRY, replace(GEOMETRY, hidden=16)):
            want = self.step(self.make(AllToAll, geometry), geometry, backward=True)
            got = self.step(self.make(self.subject("V2Canonical"), geometry), geometry, backward=True)
            assert [same(*pair) for pair in zip(got, want, strict=True)] == [True] * 3

    def check_every_bit_pattern_is_fetched_in_several_rounds(self):
        peers = self.make(self.subject("V2Canonical"), replace(GEOMETRY, hidden=256)).mover.peers
        each = peers.link.shape.capacity // self.world + 3
        patterns = (torch.arange(each * 256) * 3).to(torch.int16).view(each, 256).to(self.device)
        send, receive = [each] + [0] * (self.world - 1), [each * (self.rank == 0)] * self.world
        (moved,) = peers.move([(patterns + self.rank).view(torch.bfloat16)], send, receive)
        assert same(moved, torch.cat([patterns + rank for rank in range(self.world)])[: sum(receive)])

    def check_a_bad_delivery_raises_on_every_rank(self):
        real = Link.combine
        # A step fetches rows three times, in two halves.
        for call in range(6):
            calls = iter(range(6))

            def combine(*args, calls=calls, call=call):
                rows, weights = real(*args)
                return rows.roll(1, 0) if next(calls) == call and self.rank == 1 else rows, weights

            with mock.patch.object(Link, "combine", combine), pytest.raises(ValueError, match="labels"):
                self.step(self.make(self.subject("V2Canonical"), GEOMETRY), GEOMETRY, backward=True)

    def check_what_would_trap_is_refused(self):
        for name, sizes, options, named in [
            ("V2", {"hidden": 384}, {}, "width_multiple"),
            ("V2Canonical", {"experts": 257 * self.world}, {}, "experts"),
            ("V2", {}, {"alignment": 4}, "expanded"),
            ("V2", {}, {"cpu_sync": "no"}, "true or false"),
            ("V2Canonical", {}, {"sms": 0}, "whole number"),
        ]:
            with pytest.raises(ValueError, match=named):
                self.make(self.subject(name), replace(GEOMETRY, **sizes), **options)
        x, ids, weights = self.inputs(GEOMETRY)
        for name in ("V2", "Expanded", "V2Canonical"):
            with pytest.raises(ValueError, match="twice"):
                self.make(self.subject(name), GEOMETRY).dispatch(x, ids[:, :1].expand_as(ids), weights)

    def check_a_handle_outlives_a_buffer_that_is_outgrown(self):
        lifetime.run_cleanups()
        first = self.make(self.subject("V2"), GEOMETRY)
        want, small = self.step(first, GEOMETRY)[0], first.buffer
        rows, experts, handle = first.dispatch(*self.inputs(GEOMETRY))
        self.make(self.subject("V2"), replace(GEOMETRY, hidden=4096))
        assert first.buffer is not small and len(lifetime.REGISTRY) == 1
        assert same(first.combine(rows * (1 + experts[:, None] / 8).bfloat16(), handle), want)

    def check_each_kernel_is_compiled_ahead_by_one_rank(self):
        if self.device.type != "cpu":
            return
        geometries = [GEOMETRY, replace(GEOMETRY, max_tokens=3), replace(GEOMETRY, top_k=3)]
        for name, options in MODES:
            subject, everyone = self.subject(name), [None] * self.world
            imitation_v2.COMPILED.clear()
            subject.prepare_for(self.group, geometries, self.device, **options)
            dist.all_gather_object(everyone, imitation_v2.COMPILED, self.group)
            ahead = [kernel for kernels in everyone for kernel in kernels]
            # Later calls need a handle, and so run the dispatch that has been compiled by then.
            once = [kernel for kernel in ahead if kernel[0] != "dispatch"]
            assert len(once) == len(set(once))
            imitation_v2.COMPILED.clear()
            instance, backward = self.make(subject, geometries[2], **options), subject.limits.get("backward", True)
            if backward:
                self.step(instance, geometries[2], backward=True)
            else:
                _, experts, handle = instance.dispatch(*self.inputs(geometries[2]))
                instance.combine(torch.ones(len(experts), GEOMETRY.hidden, dtype=torch.bfloat16), handle)
            assert imitation_v2.COMPILED and set(imitation_v2.COMPILED) <= set(ahead), name


def run_rank(rank, folder, device):
    checks = Checks(device)
    for name in [name for name in vars(Checks) if name.startswith("check_")]:
        getattr(checks, name)()
    lifetime.run_cleanups()
