"""The commands that measure missing modes."""

import functools
import shlex
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from epgate.gates.core.catalogue import ROUTINGS, modes
from epgate.harness.admission.policy_file import PolicyFile
from epgate.harness.admission.trusted_key import key_at_hand
from epgate.harness.errors import UsageError
from epgate.harness.inputs.models import PRESETS, read_model
from epgate.harness.provenance.spec import SubjectSpec
from epgate.harness.run.request import DEFAULT_TOKENS, as_words, command_line, from_here
from epgate.receipts.decision import Assessment, Gap
from epgate.receipts.requirement import Requirement, shape_of
from epgate.receipts.schema import Form, Receipt, Setting


@dataclass(frozen=True)
class Remedies:
    policy: PolicyFile
    receipts: list[Path]
    root: Path | None = None
    subject: SubjectSpec | None = None  # in place of the policy's
    key: str | None = None  # one that the policy is known to trust

    def policy_run(self) -> str | None:
        """`run --policy`, if it would read the same receipts: it has one folder, and knows of no other's gaps."""
        if len(self.receipts) > 1 or self.receipts[0].is_file():
            return None
        root = ["--root", from_here(self.root.resolve())] if self.root else []
        return command_line(["run", "--policy", from_here(self.policy.path), *root, *as_words(self._files)])

    def commands(self, assessment: Assessment) -> dict[Gap, str]:
        """One command for all the gaps of a world, in the setting that they must add up with."""
        worlds: dict[tuple[int | None, Setting | None], list[Gap]] = {}
        for gap in assessment.gaps:
            worlds.setdefault((gap.world, gap.setting), []).append(gap)
        if not worlds:
            return {}
        spec = self.spec(assessment.requirement)
        elsewhere = spec.module and not spec.built_in and Path(spec.base) != Path.cwd().resolve()
        prefix = f"PYTHONPATH={shlex.quote(_short(spec.base))}${{PYTHONPATH:+:$PYTHONPATH}} " if elsewhere else ""
        found: dict[Gap, str] = {}
        for (world, setting), gaps in worlds.items():
            stated: dict[str, Any] = {"subjects": spec.given, "worlds": [world] if world else []}
            stated |= self._narrowing(assessment, gaps) | self.setting(assessment, setting) | self._files
            if capture := setting and setting.capture:  # a receipt has only the base names of its files
                files = {"capture": capture.name, "checkpoint": capture.checkpoint, "layer": capture.layer}
                stated = {name: value for name, value in stated.items() if name not in ("routings", "share")}
                stated |= {name: value for name, value in files.items() if value is not None}
            found |= dict.fromkeys(gaps, prefix + command_line(["run", *as_words(stated)]))
        return found

    def spec(self, requirement: Requirement) -> SubjectSpec:
        """With a file's name given as from the working directory."""
        spec = self.subject or self.policy.subject(requirement.rule, self.root)
        return spec if spec.module else replace(spec, given=f"{_short(spec.file)}:{spec.entry}")

    def routings(self, requirement: Requirement, keys: list[str]) -> list[str]:
        """As --routing takes them."""
        located = (key if key in ROUTINGS else self.policy.locate(requirement.routings.get(key, key)) for key in keys)
        return [name if isinstance(name, str) else _short(name) for name in located]

    def _narrowing(self, assessment: Assessment, gaps: list[Gap]) -> dict[str, Any]:
        requirement = assessment.requirement
        gates, routings = list(requirement.rule.gates or ()), list(requirement.routings)
        missing = [gap.mode for gap in gaps if gap.mode]
        # Narrow further only on the word of a receipt of this very code: stale code may have had other gates.
        if assessment.basis and missing:
            subject = assessment.basis[0].receipt.subject
            every = modes(subject.kind or "", subject.limits, subject.features, requirement.device)
            gates = list(dict.fromkeys(mode.gate for mode in missing))
            routings = list(dict.fromkeys(mode.routing for mode in missing))
            if set(routings) == {mode.routing for mode in every if mode.gate.name in gates}:
                routings = []
            if not routings and set(gates) == {mode.gate.name for mode in every}:
                gates = []
        return {"gates": gates, "routings": self.routings(requirement, routings)}

    def setting(self, assessment: Assessment, other: Setting | None) -> dict[str, Any]:
        """The fields of a `Request` that give the judged setting again, or `other`."""
        requirement = assessment.requirement
        basis = other or (assessment.basis[0].receipt.setting if assessment.basis else None)
        model = requirement.model or (basis and _model_of(basis))
        if requirement.model and self.policy.locate(requirement.model).exists():
            model = _short(self.policy.locate(requirement.model))
        share = requirement.rule.share or (1 if assessment.share_measured else None)
        if basis and (other or not (share or requirement.shape)) and (whole := basis.whole_geometry):
            share = whole.experts // basis.geometry.experts
        tokens = basis.geometry.max_tokens if basis else requirement.tokens or DEFAULT_TOKENS
        activation, format = requirement.activation, requirement.format
        if basis and not requirement.form and (basis.geometry.form != Form() or basis.geometry.format != "bf16"):
            activation, format = basis.geometry.form.activation, basis.geometry.format
        stated = {
            "device": requirement.device != "cpu" and requirement.device,
            "model": model,
            "activations": activation and [activation],
            "formats": format and [format],
            "share": share,
            "tokens": tokens != DEFAULT_TOKENS and [tokens],
            "options": dict(requirement.rule.options),
        }
        return {name: value for name, value in stated.items() if value}

    @functools.cached_property
    def _files(self) -> dict[str, Any]:
        """Where `verify` will look, and a key that it will trust. With none at hand, the command must be edited."""
        # A folder that is not there yet is the one that `run` would make.
        folder = next((path for path in self.receipts if not path.is_file()), self.receipts[0].parent)
        stand_in = f"PRIVATE_HALF_OF_{next(iter(self.policy.trusted)).name}"
        return {"out": _short(folder), "key": self.key or key_at_hand(self.policy) or stand_in}


def repeatable(requirement: Requirement, receipt: Receipt) -> bool:
    """Whether a command can be written that gives this receipt's geometry again."""
    return bool(requirement.shape or receipt.setting.model is None or _model_of(receipt.setting))


def preset_of(shape: tuple[int, ...]) -> str | None:
    return next((name for name, model in PRESETS.items() if model.shape == shape), None)


def _model_of(setting: Setting) -> str | None:
    label, shape = setting.model, shape_of(setting.whole_geometry or setting.geometry)
    if label is None:
        return None
    try:
        model = read_model(label)
    except UsageError:
        return preset_of(shape)
    return label if model.shape == shape else preset_of(shape)


def _short(path: Path | str) -> str:
    """Never mistaken for a built-in name."""
    text = from_here(path)
    return f"./{text}" if text in ROUTINGS else text
