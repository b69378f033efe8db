"""The plans of a run on a capture. Its gates keep their names, and the capture takes the place of a routing."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property

from epgate.gates.core.case import Case, RoutingSample
from epgate.gates.core.catalogue import DEFAULT_WORLDS, gate_of
from epgate.harness.errors import UsageError
from epgate.harness.inputs.capture import Capture, Copied
from epgate.harness.provenance.digests import digest_of
from epgate.harness.ranks.cluster import Cluster
from epgate.harness.run import shares
from epgate.harness.run.case_result import encodable
from epgate.harness.run.forms import in_each_form, not_the_models, unmeasurable
from epgate.harness.run.plan import ModePlan, SettingPlan
from epgate.harness.run.probe import Probe
from epgate.harness.run.recipes import missing_parts, recipes, unfollowable
from epgate.harness.views.text import count
from epgate.oracles.experts import BY_EXPERT
from epgate.receipts import schema
from epgate.subjects.declaration import BIAS, DISTRIBUTED, FORMED, ROUTERS, Declaration
from epgate.subjects.drop_in.layout import shapes_of
from epgate.subjects.protocols import Geometry, ceil_div, round_up

MODULE = "capture.gate"
# The gate that judges each kind's forward pass.
_FORWARD = {"transport": "delivery", "combine": "row-order", "router": "choice", **dict.fromkeys(FORMED, "forward")}


class CapturePlanner:
    """For one subject."""

    def __init__(self, capture: Capture, probe: Probe, declared: Declaration, cluster: Cluster) -> None:
        self.capture, self.probe, self.declared, self.scratch = capture, probe, declared, cluster.scratch
        self.request, self.kind, self.model = probe.subject.request, declared.kind, capture.model
        file, name = capture.file, probe.subject.spec.given
        if self.kind not in _FORWARD:
            raise UsageError(f"{name} is of the kind {self.kind}; --capture is for the kinds {', '.join(_FORWARD)}.")
        if len(set(cluster.nodes)) > 1:
            raise UsageError("--capture runs on one node, since the ranks read it from a scratch folder.")
        self.gates = {_FORWARD[self.kind]: False, "gradients": True}  # each with whether it goes backward
        if self.request.gates and self.gates.keys().isdisjoint(self.request.gates):
            raise UsageError(f"On a capture {name} has only the gates {' and '.join(self.gates)}.")
        if self.kind in ROUTERS and self.model is None:
            raise UsageError(f"A capture does not say how its model routes, so for {name} give the --model.")
        if self.kind != "router":
            file.require(self.kind, "x", *(() if self.kind == "block" else ("expert_ids", "weights")))
        self.sizes, self.experts_known = capture.sizes(with_weights=self.kind in FORMED)
        self.has_weights = self.kind in FORMED and bool(capture.first_expert)
        if self.kind == "block" and not self.has_weights:
            raise UsageError(f"{file.path} holds no weights, and a block needs its layer's: give the --checkpoint.")
        if (
            self.has_weights
            and self.model
            and self._parts() != (self.model.form.activation.gated, self.model.form.bias)
        ):
            raise UsageError(f"{capture.origin}: its experts differ from the model's in having a gate or biases.")

    def plans(self, worlds: Sequence[int]) -> Iterator[SettingPlan]:
        on_ranks, total, limits = self.kind in DISTRIBUTED, self.sizes.max_tokens, self.declared.limits
        for world in (worlds or self._default_worlds()) if on_ranks else (1,):
            experts = self.sizes.experts if self.experts_known else round_up(self.sizes.experts, world)
            if reason := shares.indivisible(experts, world):
                raise UsageError(reason)
            most = min(max(ceil_div(self._tokens(world), world), 1), limits.max_tokens or total)
            for tokens in sorted({min(most, tokens) for tokens in self.request.tokens}):
                for geometry in self._forms(replace(self.sizes, experts=experts, max_tokens=tokens)):
                    plan = SettingPlan(self.probe.subject, world, on_ranks, geometry, self.model and self.model.name)
                    yield self._with_modes(replace(plan, form_note=self._form_note(geometry)))

    def _tokens(self, world: int) -> int:
        """How many of the capture's can run."""
        total = self.sizes.max_tokens
        return total if self.declared.limits.unequal_tokens else total // world * world

    def _default_worlds(self) -> list[int]:
        """Those that the experts fit, or else the largest that they do."""
        fit = [world for world in range(1, max(DEFAULT_WORLDS) + 1) if self.sizes.experts % world == 0]
        return [world for world in DEFAULT_WORLDS if world in fit or not self.experts_known] or fit[-1:]

    def _parts(self) -> tuple[bool, bool]:
        """Whether the captured experts have a gate, and biases."""
        first = self.capture.first_expert
        return len(first["w_gate_up"]) > first["w_down"].shape[1], "b_down" in first

    def _forms(self, sizes: Geometry) -> list[Geometry]:
        request = replace(self.request, formats=self.request.formats or ["bf16"])
        if self.kind in ROUTERS:
            return list(recipes(self.declared, sizes, self.model, request))
        forms = in_each_form(sizes, self.declared, self.model, request)
        if not self.has_weights:
            return forms
        gated, biased = self._parts()
        forms = [replace(form, bias=form.bias and biased) for form in forms]
        return [form for form in forms if form.activation.gated == gated or request.activations] or forms

    def _form_note(self, geometry: Geometry) -> str | None:
        notes = [not_the_models(geometry, self.declared, self.model), missing_parts(self.declared, self.model)]
        if self.has_weights and not self.model and self._parts()[1] and not geometry.bias:
            notes.append(f"measured without the captured biases, as {BIAS} is not among the declared features")
        return "; ".join(filter(None, notes)) or None

    def _skip(self, plan: SettingPlan) -> str | None:
        geometry, declared, ids = plan.geometry, self.declared, self.capture.file.by_token.get("expert_ids")
        if not self._tokens(plan.world):
            return "the capture has fewer tokens than there are ranks, and the subject declares unequal_tokens = False"
        if geometry.format != "bf16":
            return f"a capture is measured only with BF16 weights, and not in {geometry.format}"
        if self.has_weights and geometry.activation.gated != self._parts()[0]:
            return f"{geometry.activation.name} and the captured experts differ in whether they have a gate"
        if self.kind not in ROUTERS and not declared.limits.inactive_slots and ids is not None and (ids < 0).any():
            return "the capture has inactive slots, and the subject declares inactive_slots = False"
        return (
            (unfollowable(geometry, declared, self.model) if self.kind in ROUTERS else unmeasurable(geometry, declared))
            or declared.limits.excludes(geometry, plan.world if plan.on_ranks else None, self.request.device)
            or self.probe.obstacle(plan.world, geometry)
        )

    def _weights(self, geometry: Geometry) -> list[Copied]:
        """All that the subject gets of the layer's parameters, or that its logits were worked out from."""
        capture, scratch = self.capture, self.scratch
        if self.kind == "router":
            found = [capture.copy_others(scratch, geometry, ("router_bias",))] if geometry.router.bias else []
            if self._makes_logits and self.model:
                found.append(capture.copy_logits(scratch, replace(geometry, router=self.model.form.router)))
            return found
        found = [capture.copy_experts(scratch)] if self.has_weights else []
        if self.kind == "block":
            names = tuple(name for name in shapes_of(geometry) if name not in BY_EXPERT)
            found.append(capture.copy_others(scratch, geometry, names))
        return found

    @cached_property
    def _makes_logits(self) -> bool:
        return self.kind == "router" and "logits" not in self.capture.file.by_token

    def _with_modes(self, plan: SettingPlan) -> SettingPlan:
        capture, request, geometry, skip = self.capture, self.request, plan.geometry, self._skip(plan)
        weights = [] if skip else self._weights(geometry)
        checkpoint = capture.checkpoint if weights else None
        seeded = self.kind in FORMED and not self.has_weights
        record = schema.Capture(
            name=encodable(capture.file.path.name),
            sha256=capture.file.sha256,
            tokens=self._tokens(plan.world),
            weights="seeded" if seeded else ("checkpoint" if checkpoint else "capture") if weights else None,
            weights_sha256=digest_of({str(at): one.sha256 for at, one in enumerate(weights)}) if weights else None,
            checkpoint=checkpoint and encodable(os.path.basename(os.path.abspath(checkpoint))),
            layer=capture.layer if checkpoint else None,
        )
        # No file has this digest, so a policy that names the file as a routing is not met by it.
        digest = digest_of({"capture": record.sha256, "weights": record.weights_sha256 or str(record.weights)})
        files = [file for one in (capture.copy_tokens(self.scratch), *weights) for file in one.files]
        sort = {"layer": "experts"}.get(self.kind, self.kind)
        params = {"captured": True, "files": files, "batch": sort, "literal": True, "seeded": seeded}
        step, note, modes = plan.world * geometry.max_tokens, self._note(plan, record), []
        spans = [(first, min(first + step, record.tokens)) for first in range(0, record.tokens, step)]
        for name, wants in self.gates.items():
            gate = replace(gate_of(name, self.kind), module=MODULE)
            mode = ModePlan(gate, record.name, str(request.capture), digest, note, skip=skip)
            if wants and not self.declared.limits.backward:
                mode = replace(
                    mode, skip="the subject declares backward = False", barred=True, asked=bool(request.gates)
                )
            elif not skip:
                cases = (
                    Case(
                        f"tokens {a} to {b - 1}",
                        geometry,
                        RoutingSample(record.name),
                        params | {"span": [a, b], "wants": wants},
                    )
                    for a, b in spans
                )
                mode = replace(mode, cases=tuple(cases), notes=tuple(filter(None, (plan.form_note, note))))
            modes += [mode] if name in (request.gates or [name]) else []
        return replace(plan, modes=tuple(modes), capture=record)

    def _note(self, plan: SettingPlan, record: schema.Capture) -> str:
        """What ran, for the report and the receipt."""
        file, geometry = self.capture.file, plan.geometry
        total = self.sizes.max_tokens
        part = f"the first {record.tokens} of " if record.tokens < total else ""
        calls = ceil_div(record.tokens, plan.world * geometry.max_tokens)
        parts = [f"judged on {part}its {count(total, 'token')}" + f", in {calls} calls" * (calls > 1)]
        layer = "" if record.layer is None else f"layer {record.layer} of "
        origins = {
            "capture": "the layer's weights are the file's",
            "checkpoint": f"the layer's weights are those of {layer}{record.checkpoint}",
            "seeded": "it holds no expert weights, so they are random ones: for the real ones give the --checkpoint",
        }
        parts += [origins[record.weights]] if record.weights else []
        parts += ["the logits are worked out from x"] * self._makes_logits
        parts += ["E is taken from the largest id: for the real one give the --model"] * (not self.experts_known)
        narrowed = [
            *file.narrowed,
            *["the layer's weights"] * bool(record.weights_sha256 and self.capture.weights.narrowed),
        ]
        parts += [f"rounded to BF16: {', '.join(narrowed)}"] if narrowed else []
        return "; ".join(parts) + ". A pass on a capture admits nothing"
