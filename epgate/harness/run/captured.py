"""The plans of a run on a capture. Its gates keep their names, and the capture takes the place of a routing."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from epgate.gates.core.case import Case, RoutingSample
from epgate.gates.core.catalogue import DEFAULT_WORLDS, gate_of
from epgate.harness.errors import UsageError
from epgate.harness.inputs.capture import Capture
from epgate.harness.inputs.stored_weights import SAME_BYTES
from epgate.harness.ranks.cluster import Cluster
from epgate.harness.run import shares
from epgate.harness.run.captured_inputs import CapturedInputs
from epgate.harness.run.forms import in_each_form, not_the_models, unmeasurable
from epgate.harness.run.plan import ModePlan, SettingPlan
from epgate.harness.run.probe import Probe
from epgate.harness.run.recipes import missing_parts, recipes, unfollowable
from epgate.subjects.declaration import BIAS, DISTRIBUTED, FORMED, ROUTERS, Declaration, Limits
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
        gates = _FORWARD[self.kind], "gradients"
        self.gates = [gate for gate in gates if gate in (self.request.gates or gates)]
        if not self.gates:
            raise UsageError(f"On a capture {name} has only the gates {' and '.join(gates)}.")
        if self.kind in ROUTERS and self.model is None:
            raise UsageError(f"A capture does not say how its model routes, so for {name} give the --model.")
        if self.kind != "router":
            file.require(self.kind, "x", *(() if self.kind == "block" else ("expert_ids", "weights")))
        self.sizes, self.experts_known = capture.sizes(with_weights=self.kind in FORMED)
        self.expert = expert = capture.first_expert if self.kind in FORMED else None
        if self.kind == "block" and not expert:
            raise UsageError(f"{file.path} holds no weights, and a block needs its layer's: give the --checkpoint.")
        form = self.model and self.model.form
        if expert and form and (expert.gated, bool(expert.biases)) != (form.activation.gated, form.bias):
            raise UsageError(f"{capture.origin}: its experts differ from the model's in having a gate or biases.")

    def plans(self, worlds: Sequence[int]) -> Iterator[SettingPlan]:
        on_ranks, name = self.kind in DISTRIBUTED, self.model.name if self.model else None
        for world in (worlds or self._default_worlds()) if on_ranks else (1,):
            experts = self.sizes.experts if self.experts_known else round_up(self.sizes.experts, world)
            if reason := shares.indivisible(experts, world):
                raise UsageError(reason)
            for form in self._forms(replace(self.sizes, experts=experts)):
                limits, total = self.declared.in_format(form.format).limits, self.sizes.max_tokens
                total -= 0 if limits.unequal_tokens else total % world
                most = min(max(ceil_div(total, world), 1), limits.max_tokens or self.sizes.max_tokens)
                for tokens in sorted({min(most, tokens) for tokens in self.request.tokens}):
                    plan = SettingPlan(self.probe.subject, world, on_ranks, replace(form, max_tokens=tokens), name)
                    yield self._with_modes(replace(plan, form_note=self._form_note(form)), limits, total)

    def _default_worlds(self) -> list[int]:
        """Those that the experts fit, or else the largest below them that they do."""
        fit = [world for world in range(1, max(DEFAULT_WORLDS) + 1) if self.sizes.experts % world == 0]
        return [world for world in DEFAULT_WORLDS if world in fit or not self.experts_known] or fit[-1:]

    def _forms(self, sizes: Geometry) -> list[Geometry]:
        request, expert = self.request, self.expert
        if self.kind in ROUTERS:
            return list(recipes(self.declared, sizes, self.model, request))
        if expert and not (self.model or request.formats):  # the weights' own format stands for a model's
            own = [name for name in SAME_BYTES.get(expert.format, (expert.format,)) if name in self.declared.formats]
            request = replace(request, formats=own or ["bf16"] * ("bf16" in self.declared.formats))
        forms = in_each_form(sizes, self.declared, self.model, request)
        if not expert:
            return forms
        forms = [replace(form, bias=form.bias and bool(expert.biases)) for form in forms]
        return [form for form in forms if form.activation.gated == expert.gated or request.activations] or forms

    def _form_note(self, geometry: Geometry) -> str | None:
        notes = [not_the_models(geometry, self.declared, self.model), missing_parts(self.declared, self.model)]
        if self.expert and self.expert.biases and not (self.model or geometry.bias):
            notes.append(f"measured without the captured biases, for which it must declare the feature {BIAS}")
        return "; ".join(filter(None, notes)) or None

    def _skip(self, plan: SettingPlan, limits: Limits, total: int) -> str | None:
        geometry, declared, ids = plan.geometry, self.declared, self.capture.file.by_token.get("expert_ids")
        if not total:
            return "the capture has fewer tokens than there are ranks, and the subject declares unequal_tokens = False"
        if self.expert and geometry.activation.gated != self.expert.gated:
            return f"{geometry.activation.name} and the captured experts differ in whether they have a gate"
        if self.kind not in ROUTERS and not limits.inactive_slots and ids is not None and (ids < 0).any():
            return "the capture has inactive slots, and the subject declares inactive_slots = False"
        return (
            (unfollowable(geometry, declared, self.model) if self.kind in ROUTERS else unmeasurable(geometry, declared))
            or limits.excludes(geometry, plan.world if plan.on_ranks else None, self.request.device)
            or self.probe.obstacle(plan.world, geometry)
        )

    def _with_modes(self, plan: SettingPlan, limits: Limits, total: int) -> SettingPlan:
        """For the first `total` tokens."""
        geometry, skip, step = plan.geometry, self._skip(plan, limits, total), plan.world * plan.geometry.max_tokens
        inputs = CapturedInputs(self.capture, self.kind, geometry, total, None if skip else self.scratch)
        spans = [] if skip else [[first, min(first + step, total)] for first in range(0, total, step)]
        sentences = inputs.sentences() + [f"cut into {len(spans)} calls"] * (len(spans) > 1)
        sentences += ["E is taken from the largest id: for the real one give the --model"] * (not self.experts_known)
        note, modes = "" if skip else "; ".join(sentences) + ". A pass on a capture admits nothing", []
        for name in self.gates:
            gate, draw = replace(gate_of(name, self.kind), module=MODULE), RoutingSample(inputs.record.name)
            mode = ModePlan(gate, draw.routing, str(self.request.capture), inputs.digest, note, skip=skip)
            params = inputs.params | {"wants": gate.direction == "backward"}
            if params["wants"] and not limits.backward:
                barred = "the subject declares backward = False"
                modes.append(replace(mode, skip=barred, barred=True, asked=name in self.request.gates))
                continue
            cases = (Case(f"tokens {a} to {b - 1}", geometry, draw, params | {"span": [a, b]}) for a, b in spans)
            modes.append(replace(mode, cases=tuple(cases), notes=tuple(filter(None, (plan.form_note, note)))))
        return replace(plan, modes=tuple(modes), capture=inputs.record)
