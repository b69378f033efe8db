"""What the admission decision is given: a requirement, the modes that it spans, and the evidence."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from datetime import timedelta

from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from epgate.receipts.options import same_options
from epgate.receipts.policy import Rule, Waiver
from epgate.receipts.schema import COMPUTES_EXPERTS, Form, Library, Receipt, Recipe, RecordedGeometry, Result

Shape = tuple[int, int, int, int]  # hidden, experts, top_k, intermediate


@dataclass(frozen=True)
class ListedMode:
    """A mode as the catalogue of gates lists it for a subject, in plain values."""

    gate: str
    routing: str  # a built-in name, or a file's sha256
    direction: str
    on_ranks: bool  # False: it is recorded at world 1 and stands for any world
    default_worlds: tuple[int, ...]
    barred_by: str | None
    world_blind: bool = False  # the gate runs on ranks, but the subject is never told of them
    not_at: tuple[int, ...] = ()  # the worlds at which there is no such question
    moot: Callable[[int], str | None] = field(default=lambda world: None, compare=False)  # why a world shows nothing


@dataclass(frozen=True)
class Evidence:
    """An authentic receipt about the required subject, and how it compares with the code as it is now."""

    source: str
    receipt: Receipt
    stale: str | None = None
    unchecked: tuple[str, ...] = ()  # a sentence for each thing that it binds and that could not be compared here
    remaining: frozenset[str] = frozenset()  # of a stale receipt: the files that it binds and that still exist
    # Where the run had no model and rounded the default's experts up to fit its world: the number before that.
    nominal_experts: int | None = None
    doubts: tuple[str, ...] = ()  # what the guard could not make sure of


@dataclass(frozen=True)
class Requirement:
    """A `[[require]]` table with one value for each part of the setting, and its files read."""

    rule: Rule
    device: str
    model: str | None = None
    shape: Shape | None = None  # the model's, or that of the share which the rule asks for
    topology: str | None = None
    gpu: str | None = None
    routings: Mapping[str, str] = field(default_factory=dict)  # name or sha256 -> as the policy wrote it
    max_age: timedelta | None = None
    tokens: int | None = None
    fails_at_any_tokens: bool = False  # the user did not say how many there will be
    recipe: Recipe | None = None  # the model's
    # These three concern only the kinds that compute experts.
    form: Form | None = None  # the model's, or that which `activation` names in its place
    activation: str | None = None
    format: str | None = None
    # Those for this subject, each with its routings by name or sha256, or None for all.
    waivers: Mapping[Waiver, frozenset[str] | None] = field(default_factory=dict)

    def selects(self, gate: str, routing: str, direction: str) -> bool:
        rule = self.rule
        return (
            (rule.gates is None or gate in rule.gates)
            and (rule.routing is None or routing in self.routings)
            and (rule.direction is None or direction in rule.direction)
        )

    def mismatch(self, receipt: Receipt, *, links: bool = True, failing: bool = False) -> str | None:
        """How the receipt's setting differs from the required one, or None.

        `links` compares how the ranks are joined, too. `failing` asks whether its failures count, which reach further
        than its passes: code that fails on a share of a model is not fit for the whole.
        """
        rule, setting, subject = self.rule, receipt.setting, receipt.subject
        if not same_options(subject.options, rule.options):
            return f"options {subject.options or 'none'}"
        # A required shape comes from a model, and no model is served by another recipe than its own.
        recipe = self.recipe and self.recipe.part_for(subject.kind)
        if setting.recipe and (recipe or self.shape) and recipe != setting.recipe:
            return f"recipe {setting.recipe}"
        if subject.kind in COMPUTES_EXPERTS and (
            other := self.other_form(setting.geometry.form, setting.geometry.format)
        ):
            return other
        ran, whole = shape_of(setting.geometry), shape_of(setting.whole_geometry or setting.geometry)
        if self.shape is None and rule.share and (whole[1] % rule.share or ran != share_of(whole, rule.share)):
            return f"{ran[1]} of {whole[1]} experts"
        part = "" if ran == whole else f"less than the model's {whole}: "
        pins: list[tuple[str, object, object]] = [
            ("device", self.device, setting.device),
            (f"{part}geometry (H, E, K, I)", None if failing and self.shape == whole else self.shape, ran),
            ("tokens", None if failing and self.fails_at_any_tokens else self.tokens, setting.geometry.max_tokens),
        ]
        if subject.kind or not failing:  # one that crashed on import told of neither, and fails with any
            pins += [("GPU", self.gpu, setting.gpu), ("wire", rule.wire, setting.wire)]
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
        versions = {name: library.version for library in subject.code.libraries for name in _names(library)}
        for name, version in rule.libraries.items():
            if canonicalize_name(name) in versions and not is_version(versions[canonicalize_name(name)], version):
                return f"{name} {versions[canonicalize_name(name)]}"
        return None

    def other_form(self, form: Form, format: str | None) -> str | None:
        """How experts of this form differ from the required ones, or None."""
        if self.form not in (None, form) or self.activation not in (None, form.activation):
            accept = ' (to accept that, say activation = "swiglu")' if form == Form() and not self.activation else ""
            return f"{form}, not {self.form or self.activation}{accept}"
        return f"format {format}" if format and self.format not in (None, format) else None

    def unused_libraries(self, used: Iterable[Library]) -> list[str]:
        """Those that the policy pins and the subject never imported."""
        known = {name for library in used for name in _names(library)}
        return [name for name in self.rule.libraries if canonicalize_name(name) not in known]


def shape_of(geometry: RecordedGeometry) -> Shape:
    return geometry.hidden, geometry.experts, geometry.top_k, geometry.intermediate


def share_of(shape: Shape, world: int) -> Shape:
    """One rank's share of a model's experts. Raises `ValueError` if the ranks cannot have equal shares."""
    hidden, experts, top_k, intermediate = shape
    if experts % world:
        raise ValueError(f"{experts} experts cannot be shared evenly among {world} ranks")
    return hidden, experts // world, min(top_k, experts // world), intermediate


def routing_of(result: Result) -> str:
    """A file is known by its bytes, so one named `balanced` cannot stand in for the built-in routing."""
    return result.routing_sha256 or result.routing


def _names(library: Library) -> set[str]:
    """A policy may name a library as it is installed or as it is imported."""
    return {canonicalize_name(name) for name in (library.name, *(module.split(".")[0] for module in library.modules))}


def is_version(found: str, wanted: str) -> bool:
    """`2.13.0` means any build of it; `2.13.0+cu130` means that one."""
    try:
        return str(Version(wanted)) in (str(Version(found)), Version(found).public)
    except InvalidVersion:
        return wanted == found
