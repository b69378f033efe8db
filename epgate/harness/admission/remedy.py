"""The command that measures a missing mode."""

import json
import os
import shlex
from dataclasses import dataclass
from pathlib import Path

from epgate.gates.core.catalogue import ROUTINGS, modes
from epgate.harness.admission.policy_file import PolicyFile
from epgate.harness.errors import UsageError
from epgate.harness.inputs.models import PRESETS, read_model
from epgate.harness.provenance.spec import SubjectSpec
from epgate.harness.run.request import DEFAULT_TOKENS, command_line
from epgate.harness.run.signing import KEY_VARIABLE, LOCAL_KEY
from epgate.receipts.decision import Assessment, Gap
from epgate.receipts.requirement import Requirement, shape_of
from epgate.receipts.schema import Form, Receipt, Setting


@dataclass(frozen=True)
class Remedies:
    policy: PolicyFile
    receipts: list[Path]
    root: Path | None = None
    subject: SubjectSpec | None = None  # in place of the policy's

    def commands(self, assessment: Assessment) -> dict[Gap, str]:
        """One command for all the gaps of a world, in the setting that they must add up with."""
        worlds: dict[tuple[int | None, Setting | None], list[Gap]] = {}
        for gap in assessment.gaps:
            worlds.setdefault((gap.world, gap.setting), []).append(gap)
        if not worlds:
            return {}
        spec = self.subject or self.policy.subject(assessment.requirement.rule, self.root)
        named = spec.given if spec.module else f"{_short(spec.file)}:{spec.entry}"
        elsewhere = spec.module and not spec.built_in and Path(spec.base) != Path.cwd().resolve()
        prefix = f"PYTHONPATH={shlex.quote(_short(spec.base))}${{PYTHONPATH:+:$PYTHONPATH}} " if elsewhere else ""
        found: dict[Gap, str] = {}
        for (world, setting), gaps in worlds.items():
            words = ["run", "--subject", named, *(["--world", str(world)] if world else [])]
            words += [*self._narrowing(assessment, gaps), *self._setting(assessment, setting), *self._files()]
            found |= dict.fromkeys(gaps, prefix + command_line(words))
        return found

    def _narrowing(self, assessment: Assessment, gaps: list[Gap]) -> list[str]:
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
        routings = [
            key if key in ROUTINGS else _short(self.policy.locate(requirement.routings.get(key, key)))
            for key in routings
        ]
        return [*_each("--gate", gates), *_each("--routing", routings)]

    def _setting(self, assessment: Assessment, other: Setting | None) -> list[str]:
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
        return [
            *(["--device", requirement.device] if requirement.device != "cpu" else []),
            *(["--model", model] if model else []),
            *(["--activation", activation] if activation else []),
            *(["--format", format] if format else []),
            *(["--share", str(share)] if share else []),
            *(["--tokens", str(tokens)] if tokens != DEFAULT_TOKENS else []),
            *_each("--option", [f"{name}={json.dumps(value)}" for name, value in requirement.rule.options.items()]),
        ]

    def _files(self) -> list[str]:
        """Where `verify` will look, and a key that it will trust, if one is at hand."""
        folder = next((path for path in self.receipts if path.is_dir()), self.receipts[0].parent)
        words = ["--out", _short(folder)]
        private = [path.with_suffix("") for path in self.policy.trusted if path.suffix == ".pub"]
        private = [path for path in private if path.is_file()]
        if KEY_VARIABLE in os.environ or not private or LOCAL_KEY.resolve() in (path.resolve() for path in private):
            return words
        return [*words, "--key", _short(private[0])]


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


def _each(option: str, values: list[str]) -> list[str]:
    return [word for value in values for word in (option, value)]


def _short(path: Path | str) -> str:
    """Relative where it lies under the working directory, and never mistaken for an option or a built-in name."""
    full = Path(path).parent.resolve() / Path(path).name
    if not full.is_relative_to(Path.cwd()):
        return str(full)
    text = str(full.relative_to(Path.cwd()))
    return f"./{text}" if text.startswith(("-", "~")) or text in ROUTINGS else text
