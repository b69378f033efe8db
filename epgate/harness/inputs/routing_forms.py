"""Finds the expert ids or the expert loads in a parsed routing file, and checks them against the model."""

import re
from array import array
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from epgate.harness.errors import UsageError
from epgate.harness.inputs.files import not_a_number, shown, whole
from epgate.harness.inputs.model_config import EXPERTS, TOP_K
from epgate.harness.inputs.server_dumps import server_arrays
from epgate.harness.inputs.tensor_files import MAX_VALUES

Ints = NDArray[np.int64]

IDS = ("topk_ids", "top_indices", "topk_idx", "topk_indices", "expert_ids", "selected_experts", "routed_experts")
_LOADS = ("logical_count", "tokens_per_expert", "expert_load")
_STATED_EXPERTS = frozenset((*EXPERTS, "n_experts", "experts"))
_STATED_TOP_K = frozenset((*TOP_K, "top_k", "topk"))
_STATED = _STATED_EXPERTS | _STATED_TOP_K
_LAYER = ("layer", "layer_id", "layer_idx")
_MOST_LAYERS = 128  # a longer axis holds tokens
_METADATA = ("meta", "metadata", "header", "summary")
_EXPECTED = "expected topk_ids or top_indices (a trace), or logical_count (a load table)"
_ANOTHER = "is this file for another model? Choose the model with --model"


@dataclass
class _Rows:
    """One layer's rows, flat, and the line or record that each came from (0 for neither)."""

    values: "array[int]" = field(default_factory=lambda: array("q"))
    sources: "array[int]" = field(default_factory=lambda: array("q"))


class RoutingParser:
    """Takes a file's records or its one document, then gives its layers."""

    def __init__(self, experts: int, top_k: int) -> None:
        self.experts, self.top_k = experts, top_k
        self.unit = "line"
        self.is_trace: bool | None = None
        self.states_experts = False
        self.remark = ""
        self._layers: defaultdict[str, _Rows] = defaultdict(_Rows)
        self._records = self._values = 0

    def document(self, found: Any) -> None:
        if isinstance(found, list) and found and all(isinstance(item, dict) for item in found):
            self.unit = "record"
            for number, record in enumerate(found, 1):
                self.record(record, number)
        elif isinstance(found, dict):
            self._check_metadata(found)
            if not self._from_server(found):
                self._named(found)
        else:
            self._add(None, found, None)

    def record(self, record: Any, number: int) -> None:
        """One line of a JSON Lines file, or one entry of a list of records."""
        try:
            self._records += 1
            if not isinstance(record, dict):
                self._add(None, record, "0", number)
                return
            self._check_metadata(record)
            if self._from_server(record, number):
                return
            key = _data_key(record)
            if key is not None:
                self._add(key, record[key], _layer_of(record), number)
            elif not _is_metadata(record, first=self._records == 1):
                raise UsageError(f"{_EXPECTED}, but found {shown(list(record))}")
        except UsageError as error:
            raise UsageError(f"{self.unit} {number}: {error}") from None

    def layers(self) -> dict[str, Ints]:
        """By layer: a trace's ids [tokens, K], or a table's load [E]. Dense layers are left out."""
        if not self._layers:
            raise UsageError(f"there is no routing in the file: {_EXPECTED}")
        layers = {}
        for name in sorted(self._layers, key=_natural):
            rows = self._layers[name]
            values = np.frombuffer(rows.values, dtype=np.int64).reshape(len(rows.sources), -1)
            if self.is_trace:
                # Recorders leave a dense layer's part of their buffer at 0 or at -1.
                if (values == -1).all() or (self.top_k > 1 and len(self._layers) > 1 and not values.any()):
                    continue
                self._check_ids(name, values)
                layers[name] = values
            elif values.any():
                layers[name] = self._load(name, values)
        if not layers:
            raise UsageError("no layer routes any token: every " + ("id is -1 or 0" if self.is_trace else "load is 0"))
        return layers

    def _from_server(self, found: dict[str, Any], source: int = 0) -> bool:
        arrays = server_arrays(found, self.experts, self.top_k)
        for key, value in arrays:
            self._add(key, value, None, source)
        return bool(arrays)

    def _named(self, found: dict[str, Any]) -> None:
        key = _data_key(found)
        if key is not None:
            if isinstance(found[key], dict):
                for layer, value in found[key].items():
                    self._add(key, value, layer)
            else:
                self._add(key, found[key], _layer_of(found))
            return
        # One entry a layer, as in `layers.3.topk_ids`, `layer_3` or `"3": {"topk_ids": ...}`.
        entries = {name: value for name, value in found.items() if isinstance(value, list | dict | np.ndarray)}
        entries = {name: value for name, value in entries.items() if name not in _METADATA}
        known = {name: key for name in entries for key in IDS + _LOADS if name.endswith(key)}
        if not known and len({re.sub(r"\d+", "", name) for name in entries}) != 1:
            raise UsageError(f"{_EXPECTED}, but found {shown(list(found))}")
        for name in known or entries:
            value, key = entries[name], known.get(name)
            if isinstance(value, dict) and (key := _data_key(value)) is not None:
                self._check_metadata(value)
                value = value[key]
            if isinstance(value, list) and value and isinstance(value[0], dict) and len(entries) == 1:
                self.document(value)
            elif key is None and re.search("phy|map|weight|logit|prob|score", name):
                raise UsageError(f"{_EXPECTED}, but found {shown(list(found))}")
            else:
                self._add(key, value, name if len(known or entries) > 1 else None)

    def _check_metadata(self, record: dict[str, Any]) -> None:
        for name in _METADATA:
            if isinstance(record.get(name), dict):
                self._check_metadata(record[name])
        for name in _STATED.intersection(record):
            value = record[name]
            stated = whole(value.item() if isinstance(value, np.ndarray) and value.size == 1 else value)
            ours, what = (self.top_k, "top-k") if name in _STATED_TOP_K else (self.experts, "number of experts")
            if stated is not None and stated != ours:
                raise UsageError(f"{name} is {stated}, but the model's {what} is {ours}: {_ANOTHER}")
            self.states_experts |= stated is not None and name in _STATED_EXPERTS

    def _add(self, key: str | None, value: Any, layer: str | None, source: int = 0) -> None:
        """Adds rows found under `key` (None if unnamed), of `layer` (None if the array's own axes say which)."""
        # One token a line is the common case, and numpy is slow on so few values.
        one_token = key in IDS and self.is_trace and type(value) is list and len(value) == self.top_k
        if one_token and set(map(type, value)) == {int} and min(value) >= -1 and max(value) < self.experts:
            rows = self._layers[layer or "0"]
            rows.values.extend(value)
            rows.sources.append(source)
            return
        if isinstance(value, list) and layer is None and not source and _ragged_layers(value):
            for number, part in enumerate(value):
                self._add(key, part, str(number))
            return
        name = key or "the array"
        values = _integers(value, name)
        # A step may have no tokens, but a token has ids.
        if not values.size and not (source and key == "topk_ids" and values.ndim == 1):
            return
        self._values += values.size
        if self._values > MAX_VALUES:
            raise UsageError(f"the file holds more than the limit of {MAX_VALUES:,} values")
        is_trace = self._is_trace(key, values)
        if self.is_trace not in (None, is_trace):
            raise UsageError("the file mixes expert ids with expert loads")
        self.is_trace = is_trace
        if layer is not None or values.ndim <= 1 + is_trace:
            self._store(layer or "0", values, source)
            return
        if values.ndim > 3:
            raise UsageError(f"{name} has shape {list(values.shape)}, and at most three axes are understood")
        # A table is [layers, E] or [steps, layers, E]. Traces come in both orders, and have more tokens than layers.
        axis = values.ndim - 2
        if is_trace:
            # Only a dense layer is all zeros, since no token chooses one expert twice.
            dense = [self.top_k > 1 and not values.any(axis=(1 - at, 2)).all() for at in (0, 1)]
            certain = key == "routed_experts" or dense[0] != dense[1]
            axis = int(key == "routed_experts" or (dense[1] if certain else values.shape[0] > values.shape[1]))
            self.remark = f", read as [{('layers, tokens', 'tokens, layers')[axis]}, K]"
            if not certain and not axis and values.shape[1] <= _MOST_LAYERS:
                self.remark += " by a guess: if its tokens come first, as vLLM's do, name the array routed_experts"
        for number, part in enumerate(np.moveaxis(values, axis, 0)):
            self._store(str(number), part, source)

    def _is_trace(self, key: str | None, values: Ints) -> bool:
        width = values.shape[-1]
        if key in IDS and width != self.top_k:
            raise UsageError(f"{key} has {width} ids a token, but the model's top-k is {self.top_k}: {_ANOTHER}")
        if key in _LOADS and width != self.experts:
            raise UsageError(f"{key} has {width} loads a layer, but the model has {self.experts} experts: {_ANOTHER}")
        if key is not None:
            return key in IDS
        if width not in (self.top_k, self.experts):
            raise UsageError(
                f"the array has shape {list(values.shape)}, but its last axis must be the model's top-k, {self.top_k} "
                f"(a trace), or its number of experts, {self.experts} (a load table): {_ANOTHER}"
            )
        if self.top_k == self.experts:
            raise UsageError("top-k equals the number of experts, so name the array topk_ids or logical_count")
        return bool(width == self.top_k)

    def _store(self, layer: str, values: Ints, source: int) -> None:
        rows = self._layers[layer]
        rows.values.frombytes(values.tobytes())
        rows.sources.extend(array("q", [source]) * (values.size // values.shape[-1]))

    def _place(self, layer: str, row: int) -> str:
        source = self._layers[layer].sources[row]
        inside = f"layer {layer if layer.isdigit() else shown(layer)}" + (f", token {row}" if self.is_trace else "")
        return f"{self.unit} {source} ({inside})" if source else inside

    def _check_ids(self, layer: str, ids: Ints) -> None:
        ordered = np.sort(ids, axis=1)
        for wrong, cause in (
            (ordered >= self.experts, f"is past the model's {self.experts} experts (ids start at 0): {_ANOTHER}"),
            (ordered < -1, "is negative, and only -1 marks an inactive slot"),
            ((ordered[:, 1:] == ordered[:, :-1]) & (ordered[:, 1:] >= 0), "is chosen twice by one token"),
        ):
            if wrong.any():
                row, slot = divmod(int(wrong.argmax()), wrong.shape[1])
                raise UsageError(f"{self._place(layer, row)}: expert id {ordered[row, slot]} {cause}")

    def _load(self, layer: str, steps: Ints) -> Ints:
        if (steps < 0).any():
            row, expert = np.argwhere(steps < 0)[0]
            raise UsageError(f"{self._place(layer, row)}: expert {expert} has a negative load, {steps[row, expert]}")
        if steps.sum(dtype=np.float64) > 2.0**62:
            raise UsageError(f"{self._place(layer, 0)}: the loads are too large to be counts")
        load: Ints = steps.sum(axis=0)
        loaded = np.count_nonzero(load)
        if loaded < self.top_k:
            raise UsageError(
                f"{self._place(layer, 0)}: only {loaded} experts have any load, but each token chooses {self.top_k}"
            )
        return load


def _data_key(record: dict[str, Any]) -> str | None:
    """The key of a record's routing. Ids are preferred to loads, which only summarise them."""
    return next((key for key in IDS + _LOADS if key in record), None)


def _is_metadata(record: dict[str, Any], first: bool) -> bool:
    """Whether a record without routing is metadata, and not a token whose ids are missing."""
    if record.get("type") in _METADATA:
        return True
    of_layer = any(name in record for name in _LAYER)
    if first:
        return not (of_layer and any(isinstance(value, list) for value in record.values()))
    return not of_layer and not _STATED.isdisjoint(record)


def _layer_of(record: dict[str, Any]) -> str | None:
    for name in _LAYER:
        layer = record.get(name)
        if isinstance(layer, np.ndarray) and layer.size == 1:
            layer = layer.item()
        if layer is not None:
            number = whole(layer)
            if number is None and not (isinstance(layer, str) and re.search(r"\d", layer)):
                raise UsageError(f"{name} must be a whole number or a numbered name, not {not_a_number(layer)}")
            label = str(layer if number is None else number)
            # Megatron numbers its multi-token prediction layers apart from the decoder's.
            return f"mtp{record['mtp_idx']}.{label}" if record.get("mtp_idx") is not None else label
    return None


def _natural(name: str) -> list[tuple[int, str]]:
    return [(len(part) if part.isdigit() else 1 << 30, part) for part in re.findall(r"\d+|\D+", name)]


def _ragged_layers(value: list[Any]) -> bool:
    """Whether this is one array a layer: tensors, or lists of tokens that differ in number."""
    if all(isinstance(part, np.ndarray) and part.ndim > 1 for part in value):
        return True
    nested = all(isinstance(part, list) and (not part or isinstance(part[0], list)) for part in value)
    return nested and len({len(part) for part in value}) > 1


def _integers(value: Any, name: str) -> Ints:
    if isinstance(value, list):
        _check_numbers(value, name)
    elif not isinstance(value, np.ndarray) or not value.ndim:
        raise UsageError(f"{name} must be a list of numbers, not {shown(value)}")
    try:
        values = np.asarray(value)
    except ValueError:
        raise UsageError(f"the rows of {name} differ in length{_first_odd_row(value)}") from None
    if values.dtype.kind not in "iuf":
        raise UsageError(f"{name} must hold whole numbers of at most 64 bits, not {values.dtype.name} values")
    if values.size > MAX_VALUES:
        raise UsageError(f"{name} holds more than the limit of {MAX_VALUES:,} values")
    with np.errstate(invalid="ignore"):
        integers = values.astype(np.int64)
    wrong = integers != values
    if wrong.any():
        place = np.unravel_index(wrong.argmax(), wrong.shape)
        index = "".join(f"[{at}]" for at in place)
        raise UsageError(f"{name}{index} is {values[place]}, but ids and counts are whole numbers of at most 64 bits")
    return integers


def _check_numbers(items: list[Any], name: str) -> None:
    """Refuses anything but numbers, since NumPy would read `true` as 1."""
    if not set(map(type, items)) <= {int, float}:
        for index, item in enumerate(items):
            if isinstance(item, list):
                _check_numbers(item, f"{name}[{index}]")
            elif type(item) not in (int, float, np.ndarray):
                raise UsageError(f"{name}[{index}] is {not_a_number(item)}, not a number")


def _first_odd_row(rows: list[Any]) -> str:
    lengths = [len(row) if isinstance(row, list) else np.size(row) for row in rows]
    odd = next((index for index, length in enumerate(lengths) if length != lengths[0]), None)
    return "" if odd is None else f": row 0 has {lengths[0]} entries, and row {odd} has {lengths[odd]}"
