"""The run-time guard: a trainer starts only in a mode that is admitted."""

import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from epgate.harness.admission import judging
from epgate.harness.admission.policy_file import PolicyFile, read_policy
from epgate.harness.admission.receipt_files import read_receipts
from epgate.harness.admission.remedy import Remedies, preset_of
from epgate.harness.admission.runtime import Runtime, gather_from, observe
from epgate.harness.errors import UsageError
from epgate.harness.inputs.expert_form import named_form, recorded, stated_form
from epgate.harness.inputs.models import read_model
from epgate.harness.inputs.recipe import recipe_of
from epgate.harness.provenance.freshness import Checkout, Running
from epgate.harness.provenance.spec import SubjectSpec, find_subject
from epgate.harness.views.ruling import Ruling, describe_waiver
from epgate.harness.views.text import one_line
from epgate.receipts.coverage import describe_form, describe_size
from epgate.receipts.decision import Assessment, Decision
from epgate.receipts.errors import NotAdmitted
from epgate.receipts.options import same_options
from epgate.receipts.policy import Rule, unknown
from epgate.receipts.requirement import Evidence, Requirement, Shape, is_version, share_of
from epgate.receipts.schema import COMPUTES_EXPERTS, Form, Recipe
from epgate.subjects.declaration import DISTRIBUTED, ROUTERS
from epgate.subjects.protocols import ACTIVATIONS, FORMATS

AnyPath = str | os.PathLike[str]
SUBGROUPS = "subgroups"


def require_admitted(
    subject: type | str,
    *,
    policy: AnyPath,
    receipts: AnyPath | Sequence[AnyPath],
    device: Any,
    model: str | None = None,
    geometry: Any = None,
    activation: str | None = None,
    format: str | None = None,
    share: int | None = None,
    tokens: int | None = None,
    group: Any = None,
    world: int | None = None,
    topology: str | None = None,
    options: Mapping[str, Any] | None = None,
    backward: bool = True,
    inactive_slots: bool = True,
    unequal_tokens: bool | None = None,
) -> None:
    """Raise `NotAdmitted` unless the policy covers this mode and the receipts admit it, for the code as it is here.

    subject: the class that is about to be used, or its name as `--subject` takes it.
    model, geometry: one of them. A preset or a config.json; or an object with `hidden`, `experts`, `top_k`,
        `intermediate` and, optionally, `max_tokens` and the form that a `Geometry` has.
    activation: what the experts compute, where that is not the model's or the geometry's own.
    format: that of the expert weights. Left out, it is the geometry's; with a model, any will do.
    share: the expert-parallel world, where the subject will hold only one rank's share of the model's experts.
    tokens: the most tokens on a rank, in place of `max_tokens`. Left out, a pass at any number will do, with a
        warning, and a failure at any number denies.
    group: the expert-parallel process group, from which world, backend and topology are observed. Every rank of it
        must make the call, and all raise if one does. Without a group, give `world` and, on GPUs, `topology`.
    backward, inactive_slots: whether gradients will flow through the subject, and whether any id will be -1.
    unequal_tokens: whether the ranks may have different numbers of tokens in one call. True needs a pass under the
        routing `uneven`. Left out, a subject that declares otherwise is refused, and the lack of that pass warns.
    """
    refusal, cause, cautions = None, None, []
    try:
        here = observe(device, group, world, topology)
        shape, tokens = _shape(model, geometry, tokens)
        named = preset_of(shape) if model is None else str(model)
        spec = find_subject(subject, Path(), Path(policy).parent)
        intent = _Intent(
            spec,
            subject if isinstance(subject, type) else None,
            here,
            named,
            _shared(shape, share),
            share,
            tokens,
            options or {},
            recipe_of(geometry if model is None else read_model(str(model)).form),
            *_form(model, geometry, activation, format, named),
        )
        folders = [Path(receipts)] if isinstance(receipts, str | os.PathLike) else [Path(path) for path in receipts]
        cautions = intent.check(read_policy(Path(policy)), folders, backward, inactive_slots, unequal_tokens)
    except NotAdmitted as error:
        refusal = str(error)
    except Exception as error:  # whatever went wrong, the peers must hear of it
        refusal, cause = f"Not admitted: {error}", None if isinstance(error, UsageError) else error
    others = [f"On rank {rank}: {text}" for rank, text in enumerate(gather_from(group, refusal)) if text]
    if others:
        raise NotAdmitted(refusal or others[0]) from cause
    for caution in cautions:
        warnings.warn(caution, stacklevel=2)


@dataclass(frozen=True)
class _Intent:
    """The mode that the trainer is about to run in."""

    spec: SubjectSpec
    subject: type | None
    here: Runtime
    model: str | None
    shape: Shape  # of the share, if there is one
    share: int | None
    tokens: int | None
    options: Mapping[str, Any]
    recipe: Recipe
    form: Form
    activation: str | None  # as a command must name it, beside the model
    format: str | None

    def __str__(self) -> str:
        here = self.here
        parts = [here.device, here.gpu, here.topology, here.world and f"world {here.world}"]
        parts += ["H={} E={} K={} I={}".format(*self.shape), self.tokens and f"T={self.tokens}", f"torch {here.torch}"]
        parts += [describe_form(self.form, self.format or "bf16")]
        parts += [f"{name}={value}" for name, value in self.options.items()]
        return f"{self.spec.name} ({', '.join(str(part) for part in parts if part)})"

    def check(
        self, policy: PolicyFile, folders: list[Path], backward: bool, inactive_slots: bool, unequal_tokens: bool | None
    ) -> list[str]:
        """Raise `NotAdmitted`, or return what to warn of."""
        listed = [found for rule in _rules_for(self.spec, policy) for found in policy.requirements(rule)]
        receipt_files = read_receipts(folders, list(policy.trusted.values()), lean=True)
        running = Running(self.subject, policy.policy.ignore_variables, policy.policy.ignore_patches)
        checkout = Checkout(self.spec, policy.policy.accept_suites, running=running, options=self.options)
        evidence = judging.gather(checkout, receipt_files)
        kinds = {item.receipt.subject.kind for item in evidence if item.stale is None} - {None}
        here = self.here
        if kinds and kinds.isdisjoint(DISTRIBUTED):  # it runs in one process, whatever surrounds it
            here = replace(here, world=None, topology=None, backend=None, nodes=None, subgroup=False)
        elif kinds and not (here.world and (here.topology or here.world == 1)):
            raise NotAdmitted(f"Not admitted: {self}. It runs across ranks: give `group`, or `world` and `topology`.")
        for kind in kinds.intersection(ROUTERS):
            own = self.recipe.part_for(kind)
            listed = [found for found in listed if found.recipe is None or found.recipe.part_for(kind) == own]
        if not kinds.isdisjoint(COMPUTES_EXPERTS):
            listed = [found for found in listed if not found.other_form(self.form, self.format)]
        requirements = [self._narrow(requirement, here) for requirement in listed if self._within(requirement, here)]
        if not requirements:
            raise NotAdmitted(f"Not admitted: {self}. No [[require]] table of {policy.path} covers this mode.")
        assessments = [judging.find(item, evidence) for item in requirements]
        if here.subgroup:
            assessments += [_in_subgroups(item, evidence) for item in requirements]
        decision = Decision(tuple(assessments), tuple(receipt_files.rejected))
        if not decision.admitted:
            remedies = Remedies(policy, folders, subject=self.spec)
            raise NotAdmitted(
                f"Not admitted: {self}.\n{Ruling(decision, remedies.commands, len(receipt_files.opened))}"
            )
        passed = [mode for assessment in assessments[: len(requirements)] for _, mode in assessment.met]
        subject = decision.assessments[0].basis[0].receipt.subject
        if self.tokens is None and (most := subject.limits.get("max_tokens")):
            raise NotAdmitted(f"Not admitted: {self}. It declares max_tokens = {most}, so give `tokens`.")
        # The tokens of one process cannot be unequal.
        may_differ = (unequal_tokens is None or bool(unequal_tokens)) and (here.world or 1) > 1
        if may_differ and subject.limits.get("unequal_tokens") is False:
            raise NotAdmitted(
                f"Not admitted: {self} for unequal_tokens=True. It declares unequal_tokens = False, "
                "so give that too, if every rank has the same number of tokens in every call."
            )
        possible = judging.catalogue(requirements[0])(subject)

        def lacks(part: str, value: str) -> bool:
            applies, shown = (any(getattr(mode, part) == value for mode in modes) for modes in (possible, passed))
            return applies and not shown

        for wanted, argument, part, value in (
            (True, "the forward pass", "direction", "forward"),
            (backward, "backward=True", "direction", "backward"),
            (inactive_slots, "inactive_slots=True", "routing", "dropped-slots"),
            (may_differ and unequal_tokens, "unequal_tokens=True", "routing", "uneven"),
        ):
            if wanted and lacks(part, value):
                raise NotAdmitted(f"Not admitted: {self} for {argument}. The policy admits no mode of {part} {value}.")
        doubts = sorted({f"{doubt}." for found in assessments for item in found.basis for doubt in item.doubts})
        waivers = dict.fromkeys(failure.waiver for found in assessments for failure in found.waived)
        doubts += [one_line(f"Admitted with a waived failure: {describe_waiver(one)}") for one in waivers if one]
        if may_differ and lacks("routing", "uneven"):
            doubts.append(
                f"{self.spec.name} is admitted with no pass under the routing uneven. Require that in the policy, "
                "or give unequal_tokens=False if every rank has the same number of tokens in every call."
            )
        if self.tokens is not None:
            return doubts
        sizes = " and at ".join(dict.fromkeys(describe_size(item.basis[0].receipt) for item in assessments))
        return [
            *doubts,
            f"{self.spec.name} is admitted on evidence at {sizes}. Give `tokens` to require the real size.",
        ]

    def _within(self, requirement: Requirement, here: Runtime) -> bool:
        rule = requirement.rule
        pairs = [
            (requirement.device, here.device),
            (requirement.shape, self.shape),
            (requirement.topology, here.topology),
            (requirement.gpu, here.gpu),
            (requirement.tokens, self.tokens),
            (rule.backend, here.backend),
            (rule.nodes, here.nodes),
        ]
        return (
            all(wanted is None or found is None or wanted == found for wanted, found in pairs)
            and (rule.world is None or here.world is None or here.world in rule.world)
            and (requirement.shape is not None or rule.share in (None, self.share or 1))
            and (rule.torch is None or is_version(here.torch, rule.torch))
            and same_options(rule.options, self.options)
        )

    def _narrow(self, requirement: Requirement, here: Runtime) -> Requirement:
        """What the policy left open is now known."""
        rule = requirement.rule
        known = {
            "world": (here.world,) if here.world else rule.world,
            "share": self.share or rule.share,
            "backend": here.backend or rule.backend,
            "nodes": here.nodes or rule.nodes,
            "torch": here.torch,
        }
        return replace(
            requirement,
            rule=rule.model_copy(update=known),
            model=requirement.model or self.model,
            shape=self.shape,
            form=self.form,
            activation=requirement.activation or self.activation,
            format=self.format or requirement.format,
            recipe=self.recipe,
            topology=here.topology or requirement.topology,
            gpu=here.gpu,
            tokens=self.tokens or requirement.tokens,
            fails_at_any_tokens=self.tokens is None,
        )


def _in_subgroups(requirement: Requirement, evidence: Sequence[Evidence]) -> Assessment:
    """Whatever gates the policy names. A pass counts at any world that the gate splits into groups of several ranks."""

    def at(world: tuple[int, ...] | None) -> Assessment:
        rule = requirement.rule.model_copy(
            update={"gates": (SUBGROUPS,), "routing": None, "direction": None, "world": world, "nodes": None}
        )
        return judging.find(replace(requirement, rule=rule, routings={}), evidence)

    if (anywhere := at(None)).failures:
        return anywhere
    worlds = sorted({item.receipt.setting.world for item in evidence})
    passes = (found for world in worlds if (found := at((world,))).verdict == "passed")
    # Its own world may be one that cannot be split. Then the remedy names the default ones.
    own = at(requirement.rule.world)
    return next(passes, own if own.gaps else anywhere)


def _shared(shape: Shape, share: int | None) -> Shape:
    if share is None:
        return shape
    if type(share) is not int or share < 1:
        raise UsageError(f"share is {share!r}, not a positive integer")
    try:
        return share_of(shape, share)
    except ValueError as error:
        raise UsageError(f"share={share} does not fit the model: {error}") from None


def _shape(model: str | None, geometry: Any, tokens: int | None) -> tuple[Shape, int | None]:
    if (model is None) == (geometry is None):
        raise UsageError("give either `model` or `geometry`: evidence for one shape says nothing of another")
    source = geometry if model is None else read_model(str(model))
    names = ("hidden", "experts", "top_k", "intermediate", "max_tokens")
    sizes: list[Any] = [source.get(n) if isinstance(source, Mapping) else getattr(source, n, None) for n in names]
    sizes[4] = sizes[4] if tokens is None else tokens
    for name, size in zip(names, sizes, strict=True):
        if not (isinstance(size, int) and size > 0) and (name, size) != ("max_tokens", None):
            raise UsageError(f"the geometry's {name} is {size!r}, not a positive integer")
    return (sizes[0], sizes[1], sizes[2], sizes[3]), sizes[4]


def _form(
    model: str | None, geometry: Any, activation: str | None, format: str | None, preset: str | None
) -> tuple[Form, str | None, str | None]:
    """The form that is about to run, the name that a command needs for it, and the format if it is known."""
    for what, name, choices in (("activation", activation, ACTIVATIONS), ("format", format, FORMATS)):
        if name is not None and name not in choices:
            raise UsageError(unknown(what, str(name), choices))
    if model is not None:
        return recorded(named_form(read_model(str(model)).form, activation)), activation, format
    stated = stated_form(geometry)
    form = recorded(named_form(stated, activation))
    # The command that a refusal prints names the preset of these sizes, whose form may be another.
    other = preset is not None and recorded(read_model(preset).form) != form
    return form, form.activation if other else activation, format or stated.format


def _rules_for(spec: SubjectSpec, policy: PolicyFile) -> list[Rule]:
    """Those for this very file; or, where it was deployed apart from the policy, for a file of its name."""
    exact, alike = [], []
    for rule in policy.policy.require:
        try:
            listed = policy.subject(rule)
            file, entry = listed.file, listed.entry
        except UsageError:
            file, _, entry = rule.subject.rpartition(":")
        if entry == spec.entry and file == spec.file:
            exact.append(rule)
        elif entry == spec.entry and os.path.basename(file) == os.path.basename(spec.file):
            alike.append(rule)
    return exact or alike
