"""What the admission decision is given: a requirement, the modes that it spans, and the evidence."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import timedelta

from epgate.receipts.options import same_options
from epgate.receipts.policy import Rule
from epgate.receipts.schema import Geometry, Receipt, Result

Shape = tuple[int, int, int, int]  # hidden, experts, top_k, intermediate


@dataclass(frozen=True)
class Mode:
    """One gate under one routing, as the catalogue of gates lists it for a subject."""

    gate: str
    routing: str  # a built-in name, or a file's sha256
    direction: str
    on_ranks: bool  # False: it is recorded at world 1 and stands for any world
    default_worlds: tuple[int, ...]
    barred_by: str | None
    world_blind: bool = False  # the gate runs on ranks, but the subject is never told of them


@dataclass(frozen=True)
class Evidence:
    """An authentic receipt about the required subject, and how it compares with the code as it is now."""

    source: str
    receipt: Receipt
    stale: str | None = None
    unchecked: tuple[str, ...] = ()  # libraries that are not installed here
    # Where the run had no model and rounded the default's experts up to fit its world: the number before that.
    nominal_experts: int | None = None


@dataclass(frozen=True)
class Requirement:
    """A `[[require]]` table with one value for each part of the setting, and its files read."""

    rule: Rule
    device: str
    model: str | None = None
    shape: Shape | None = None
    topology: str | None = None
    gpu: str | None = None
    routings: Mapping[str, str] = field(default_factory=dict)  # name or sha256 -> as the policy wrote it
    max_age: timedelta | None = None

    def selects(self, gate: str, routing: str, direction: str) -> bool:
        rule = self.rule
        return (
            (rule.gates is None or gate in rule.gates)
            and (rule.routing is None or routing in self.routings)
            and (rule.direction is None or direction in rule.direction)
        )

    def mismatch(self, receipt: Receipt, *, links: bool = True) -> str | None:
        """How the receipt's setting differs from the required one, or None. `links`: how ranks are joined, too."""
        rule, setting, subject = self.rule, receipt.setting, receipt.subject
        if not same_options(subject.options, rule.options):
            return f"options {subject.options or 'none'}"
        pins: list[tuple[str, object, object]] = [
            ("device", self.device, setting.device),
            ("geometry (H, E, K, I)", self.shape, shape_of(setting.geometry)),
            ("tokens", rule.tokens, setting.geometry.max_tokens),
            ("GPU", self.gpu, setting.gpu),
            ("wire", rule.wire, setting.wire),
        ]
        if links:
            pins += [
                ("topology", self.topology, setting.topology),
                ("nodes", rule.nodes, setting.nodes),
                ("backend", rule.backend, setting.backend),
            ]
        for name, wanted, found in pins:
            if wanted is not None and wanted != found:
                return f"{name} {found}"
        if rule.torch and not is_version(receipt.environment.torch, rule.torch):
            return f"torch {receipt.environment.torch}"
        versions = {_plain(library.name): library.version for library in subject.code.libraries}
        for name, version in rule.libraries.items():
            if _plain(name) in versions and not is_version(versions[_plain(name)], version):
                return f"{name} {versions[_plain(name)]}"
        return None

    def unused_libraries(self, used: list[str]) -> list[str]:
        """Those that the policy pins and the subject never imported."""
        return [name for name in self.rule.libraries if _plain(name) not in map(_plain, used)]


def shape_of(geometry: Geometry) -> Shape:
    return geometry.hidden, geometry.experts, geometry.top_k, geometry.intermediate


def routing_of(result: Result) -> str:
    """A file is known by its bytes, so one named `balanced` cannot stand in for the built-in routing."""
    return result.routing_sha256 or result.routing


def is_version(found: str, wanted: str) -> bool:
    """`2.13.0` means any build of it; `2.13.0+cu130` means that one."""
    return wanted in (found, found.partition("+")[0])


def _plain(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()
