"""What `--routing FILE` names: a per-token trace to replay, or an expert-load table to sample from."""

import gzip
import hashlib
import io
import re
import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from epgate.gates.core.case import RoutingSample
from epgate.harness.errors import UsageError
from epgate.harness.inputs.files import MIB, decode, parse_json, read_bytes, reading
from epgate.harness.inputs.routing_forms import Ints, RoutingParser
from epgate.harness.inputs.tensor_files import MAX_BYTES, SUFFIXES, load_tensors

# Parsed JSON takes many times its size in memory. JSON Lines is parsed a line at a time.
MAX_JSON_BYTES = 64 * MIB
X = ("x", "hidden_states")  # the names of a real run's tokens
_ONLY_IDS = "Only its ids are used, and not its x or weights: to judge the subject on those, give it to --capture"


@dataclass(frozen=True, eq=False)
class RoutingFile:
    name: str
    sha256: str
    is_trace: bool
    layers: tuple[Ints, ...]  # each a trace's ids [tokens, K], or a table's load [E]
    remark: str = ""
    holds_x: bool = False

    def draws(self, tokens: int, most: int) -> tuple[tuple[RoutingSample, ...], str]:
        """At most `most` draws of `tokens` tokens each, and a sentence on how much of the file they are."""
        if tokens < 1 or most < 1:
            raise ValueError(f"tokens and most must be positive, not {tokens} and {most}")
        if not self.is_trace:
            chosen = _choose([[load.max() / load.sum()] for load in self.layers], most)
            loads = [self.layers[layer].astype(np.float64).tolist() for layer, _ in chosen]
            sentence = f"sampled from {len(loads)} of the load table's {len(self.layers)} routed layers"
            if len(loads) < len(self.layers):
                sentence += ", including the most skewed"
            return tuple(RoutingSample(self.name, number, load=load) for number, load in enumerate(loads)), sentence
        skews = [[_busiest(ids[at : at + tokens]) for at in range(0, len(ids), tokens)] for ids in self.layers]
        chosen = _choose(skews, most)
        # A slice that runs past the end of its layer goes on from the layer's start.
        rows = [(layer, np.arange(part * tokens, (part + 1) * tokens)) for layer, part in chosen]
        used = {layer: np.zeros(len(self.layers[layer]), bool) for layer, _ in chosen}
        for layer, at in rows:
            used[layer][at % len(used[layer])] = True
        taken, total = sum(int(marks.sum()) for marks in used.values()), sum(map(len, self.layers))
        sentence = (
            f"replayed {taken:,} of the trace's {total:,} tokens, from {len(used)} of its {len(self.layers)} layers"
            f"{self.remark}{', including the most skewed slice' if taken < total else ''}"
        )
        if taken < len(chosen) * tokens:
            sentence += f"; tokens were repeated to fill batches of {tokens:,}"
        if self.holds_x:
            sentence += f". {_ONLY_IDS}"
        slices = (self.layers[layer][at % len(used[layer])].tolist() for layer, at in rows)
        return tuple(RoutingSample(self.name, number, ids=ids) for number, ids in enumerate(slices)), sentence


def _busiest(ids: Ints) -> float:
    return float(np.bincount(ids[ids >= 0], minlength=1).max())


def _spread(items: list[int], count: int) -> list[int]:
    return [items[at] for at in np.linspace(0, len(items) - 1, min(count, len(items))).round().astype(int)]


def _choose(skews: list[list[float]], most: int) -> list[tuple[int, int]]:
    """(layer, part) pairs in the file's order: the most skewed, then as many from each layer as from any other."""
    worst = max(range(len(skews)), key=lambda layer: max(skews[layer]))
    shares = [int(layer == worst) for layer in range(len(skews))]
    for share in range(most):
        waiting = [layer for layer, parts in enumerate(skews) if shares[layer] == share < len(parts)]
        for layer in _spread(waiting, most - sum(shares)):
            shares[layer] += 1
    chosen = [(worst, int(np.argmax(skews[worst])))]
    for layer, parts in enumerate(skews):
        others = [part for part in range(len(parts)) if (layer, part) != chosen[0]]
        chosen += [(layer, part) for part in _spread(others, shares[layer] - (layer == worst))]
    return sorted(chosen)


def read_routing(path: Path, experts: int, top_k: int) -> RoutingFile:
    """The file's routing, if it is a model's with these experts and this top-k."""
    with reading(path):
        data = read_bytes(path, MAX_BYTES)
        found = RoutingParser(experts, top_k)
        try:
            holds_x = _collect(found, data, path)
        except RecursionError:
            raise UsageError("the data is nested too deeply") from None
        layers = tuple(found.layers().values())
        if found.is_trace and not found.states_experts:
            _refuse_smaller_model(layers, experts, top_k)
    digest = hashlib.sha256(data).hexdigest()
    return RoutingFile(path.name, digest, bool(found.is_trace), layers, found.remark, holds_x)


def _collect(found: RoutingParser, data: bytes, path: Path) -> bool:
    """Also says whether the file holds a real run's tokens."""
    if data.startswith(b"\x1f\x8b") and path.suffix.lower() not in SUFFIXES:
        data, path = _gunzip(data), path.with_suffix("")
    suffix = path.suffix.lower()
    if suffix in SUFFIXES:
        loaded = load_tensors(data, suffix)
        holds_x = isinstance(loaded, dict) and any(name.rpartition(".")[2] in X for name in loaded)
        try:
            found.document(loaded)
        except UsageError as error:
            raise UsageError(f"{error}. {_ONLY_IDS}") if holds_x else error from None
        return holds_x
    if data.startswith((b"\x80", b"PK\x03\x04", b"\x93NUMPY")):
        raise UsageError(f"a binary file must end in one of {', '.join(SUFFIXES)}; a bare pickle is never loaded")
    text = decode(data)
    if not re.match(r"\s*([\[{#]|/[/*])", text):  # the parser names a comment
        raise UsageError(
            f"line 1: the file starts with {text[:20]!r}; routing is JSON, JSON Lines or one of {', '.join(SUFFIXES)}"
        )
    if not _is_json_lines(text):
        found.document(parse_json(_bounded(text)))
        return False
    for number, line in enumerate(re.finditer(r"[^\n]*\n?", text), 1):
        if line[0].strip():
            found.record(parse_json(_bounded(line[0]), number), number)
    return False


def _is_json_lines(text: str) -> bool:
    """Whether the first line closes its brackets and more follows, whatever the file is called."""
    first = re.match(r"\s*([^\n]*)\n\s*\S", text)
    return first is not None and sum(map(first[1].count, "[{")) <= sum(map(first[1].count, "]}"))


def _bounded(text: str) -> str:
    if len(text) > MAX_JSON_BYTES:
        raise UsageError(f"one JSON document may have at most {MAX_JSON_BYTES // MIB} MiB; use JSON Lines or .npy")
    return text


def _gunzip(data: bytes) -> bytes:
    try:
        data = gzip.GzipFile(fileobj=io.BytesIO(data)).read(MAX_BYTES + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise UsageError(f"the gzip file is damaged: {error}") from None
    if len(data) > MAX_BYTES:
        raise UsageError(f"the file unpacks to more than the limit of {MAX_BYTES // MIB} MiB")
    return data


def _refuse_smaller_model(layers: tuple[Ints, ...], experts: int, top_k: int) -> None:
    """Refuses a long trace that uses just the experts below some id, as a smaller model's does."""
    load = np.sum([np.bincount(ids[ids >= 0], minlength=experts) for ids in layers], axis=0)
    used = np.flatnonzero(load)
    span, tokens = int(used[-1]) + 1, sum(map(len, layers))
    if tokens >= 200 and top_k < span <= 0.8 * experts and len(used) >= 0.9 * span:
        raise UsageError(
            f"all {tokens:,} tokens choose among experts 0 to {span - 1}, but the model has {experts}: this looks like "
            f"a trace for another model, of {span} experts. Choose that model with --model, or state "
            f'"num_experts": {experts} in the file (in JSON Lines, as a first line)'
        )
