"""Reads a policy and the files that it names."""

import itertools
import json
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, get_args

from pydantic import ValidationError

from epgate.gates.core.catalogue import FEATURES, GATES, ROUTINGS
from epgate.harness.errors import UsageError
from epgate.harness.inputs.expert_form import named_form, recorded
from epgate.harness.inputs.files import MIB, decode, read_bytes, reading
from epgate.harness.inputs.models import Model, read_model
from epgate.harness.inputs.recipe import recipe_of
from epgate.harness.provenance import spec as specs
from epgate.harness.provenance.digests import sha256_of
from epgate.harness.provenance.places import PACKAGE, home
from epgate.harness.run.signing import read_key
from epgate.receipts import keys
from epgate.receipts.errors import BadKey, BadPolicy
from epgate.receipts.policy import Policy, Rule, parse_policy, unknown
from epgate.receipts.requirement import Requirement, Shape, share_of
from epgate.subjects.declaration import REDUCTIONS, Capacity, Kind, Limits
from epgate.subjects.protocols import ACTIVATIONS, FORMATS

_GATE_NAMES = list(dict.fromkeys(gate.name for gate in GATES))
_SWITCHES = [name for name, field in Limits.model_fields.items() if field.default is True] + ["promotion_interval"]


@dataclass(frozen=True)
class PolicyFile:
    path: Path
    policy: Policy
    trusted: dict[Path, keys.PublicKey]  # one entry a key, however often it is listed

    def locate(self, name: str) -> Path:
        """Beside the policy, or else in the working directory."""
        path = self.path.parent / os.path.expanduser(name)
        return Path(name) if not path.exists() and os.path.exists(name) else path

    def requirements(self, rule: Rule) -> list[Requirement]:
        with reading(self.path):
            routings = {self._routing(name): name for name in rule.routing or ()}
            models = [(name, self._shape(name, rule.share)) for name in rule.model] if rule.model else [(None, None)]
            waivers = {
                waiver: frozenset(map(self._routing, waiver.routing)) if waiver.routing else None
                for waiver in self.policy.waive
                if self._same_subject(waiver.subject, rule.subject)
            }
            forms = {name: self._model(name).form for name, _ in models if name}
        recipes = {name: recipe_of(form) for name, form in forms.items()}
        age = min(filter(None, (rule.max_age, self.policy.max_age)), default=None)
        found = [
            Requirement(
                rule, device, model, shape, topology, gpu, routings, age, tokens, recipe=recipes.get(model or "")
            )
            for device, (model, shape), tokens, topology, gpu in itertools.product(
                rule.device, models, rule.tokens or (None,), rule.topology or (None,), rule.gpu or (None,)
            )
        ]
        return [
            replace(
                one,
                form=recorded(named_form(forms[one.model], activation)) if one.model else None,
                activation=activation,
                format=format,
                waivers=waivers,
            )
            for one, activation, format in itertools.product(found, rule.activation or (None,), rule.format or (None,))
        ]

    def subject(self, rule: Rule, root: Path | None = None) -> specs.SubjectSpec:
        """With `root`, it is looked for in that checkout and nowhere else."""
        folder = self.path.resolve().parent
        bases = [folder, Path.cwd()]
        if root is not None:
            top = next((parent for parent in (folder, *folder.parents) if (parent / ".git").exists()), folder)
            bases = [root / folder.relative_to(top), root]
        errors = []
        for base in bases:
            try:
                found = specs.parse(rule.subject, base)
            except UsageError as error:
                errors.append(str(error))
                continue
            installed = home(found.file) == "library" or Path(found.file).is_relative_to(PACKAGE)
            if root is None or (found.module and installed) or Path(found.file).is_relative_to(root.resolve()):
                return found
            errors.append(f"The subject {rule.subject!r} lies outside --root {root}.")
        raise UsageError(f"{self.path}: {errors[0]}")

    def _same_subject(self, one: str, other: str) -> bool:
        """However each is spelt: `./mine.py:Mine` is `mine:Mine`."""
        if one == other:
            return True
        try:
            first, second = (self.subject(Rule(subject=name)) for name in (one, other))
        except UsageError:
            return False
        return (first.file, first.entry) == (second.file, second.entry)

    def _routing(self, name: str) -> str:
        if name in ROUTINGS:
            return name
        if not self.locate(name).is_file():
            raise UsageError(f"{unknown('routing', name, ROUTINGS)}, and there is no such file")
        return sha256_of(self.locate(name))

    def _model(self, name: str) -> Model:
        return read_model(name, Path() if self.locate(name) == Path(name) else self.path.parent)

    def _shape(self, name: str, share: int | None) -> Shape:
        shape = self._model(name).shape
        try:
            return share_of(shape, share) if share else shape
        except ValueError as error:
            raise UsageError(f"share = {share} does not fit {name}: {error}") from None


def read_policy(path: Path) -> PolicyFile:
    """Raises `UsageError` unless every word of it is understood."""
    with reading(path):
        try:
            policy = parse_policy(decode(read_bytes(path, MIB)))
            for rule in policy.require:
                _check_names(rule)
            for number, waiver in enumerate(policy.waive, 1):
                if waiver.gate not in _GATE_NAMES:
                    raise BadPolicy(f"[[waive]] {number}: {unknown('gate', waiver.gate, _GATE_NAMES)}")
        except BadPolicy as error:
            raise UsageError(f"bad policy: {error}") from None
        # Keys never come from the working directory, which may be the change that is being judged.
        files = [path.parent / os.path.expanduser(name) for name in policy.trust]
        return PolicyFile(path, policy, read_trusted(files))


def check_root(root: Path | None, policy: Path | None) -> None:
    if root is not None and policy is None:
        raise UsageError("--root says where to find the subjects of a policy, so give --policy.")
    if root is not None and not root.is_dir():
        raise UsageError(f"--root {root} is not a folder.")


def read_trusted(files: list[Path]) -> dict[Path, keys.PublicKey]:
    found: dict[Path, keys.PublicKey] = {}
    for file in files:
        try:
            key = keys.read_public(read_key(file))
        except BadKey as error:
            raise UsageError(f"trusted key {file}: {error}") from None
        if all(key.id != other.id for other in found.values()):
            found[file] = key
    return found


def _check_names(rule: Rule) -> None:
    for what, names, choices in (
        ("gate", rule.gates or (), _GATE_NAMES),
        ("limit in accept_limits", rule.accept_limits, _SWITCHES),
        ("feature", rule.features, sorted(FEATURES)),
        ("activation", rule.activation or (), ACTIVATIONS),
        ("format", rule.format or (), FORMATS),
        ("kind", filter(None, [rule.kind]), get_args(Kind)),
        ("reduction", filter(None, [rule.reduction]), REDUCTIONS),
    ):
        for name in names:
            if name not in choices:
                raise BadPolicy(unknown(what, name, choices))
    if rule.capacity is not None:
        _check_capacity(rule.capacity)
    try:
        json.dumps(rule.options, allow_nan=False)
    except ValueError:
        raise BadPolicy(f"the options of {rule.subject} hold a number that is not finite") from None


def _check_capacity(stated: dict[str, Any]) -> None:
    try:
        recorded = Capacity.model_validate(stated).model_dump(exclude_defaults=True)
    except ValidationError as error:
        problem = error.errors()[0]
        raise BadPolicy(f"{'.'.join(map(str, ('capacity', *problem['loc'])))}: {problem['msg']}") from None
    if recorded != stated:
        raise BadPolicy(f"write the capacity as a receipt has it: {recorded}")
