"""Finds code that this process has put in the place of a measured function or class."""

import ast
import functools
import importlib.util
import re
import sys
from abc import ABCMeta
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any

from epgate.harness.provenance import sources
from epgate.harness.provenance.attribution import package_of
from epgate.harness.provenance.module_source import is_same, stored_names
from epgate.harness.provenance.places import home
from epgate.harness.provenance.values import members, own_attributes

Namespace = dict[str, Any]
_DECORATING = ("torch", "triton")  # a development checkout of one is neither installed nor bound
_BINDERS = {staticmethod: "__func__", classmethod: "__func__", MethodType: "__func__", property: "fget"}
_BINDERS |= {functools.partial: "func", functools.partialmethod: "func"}
_SCALARS = (bool, int, float, complex, str, bytes, type(None))
_MOST_WRAPPERS = 16


@dataclass(frozen=True)
class Patches:
    """`rebound` names are changed by the measured code, and functions from `trusted` files may replace others."""

    rebound: Collection[str]
    trusted: Collection[str]
    compiles: bool = False  # the measured code calls a `compile`

    def in_module(self, tree: ast.Module, namespace: Namespace, subject: type | None = None) -> Iterator[str]:
        stores = Counter(stored_names(tree.body))
        for statement in tree.body:
            if isinstance(statement, ast.ImportFrom):
                yield from self._in_import(statement, namespace, stores)
            elif isinstance(statement, ast.FunctionDef | ast.ClassDef):
                name = statement.name
                value = subject if subject and subject.__qualname__ == name else namespace.get(name)
                if name not in self.rebound and self._replaces(value, statement, namespace, stores):
                    yield name
                elif isinstance(statement, ast.ClassDef) and isinstance(value, type) and value.__qualname__ == name:
                    yield from (f"{name}.{member}" for member in self._in_class(statement, value, namespace))

    def in_instance(self, instance: object) -> Iterator[str]:
        """Attributes that hide a member of its class, and that the measured code never sets."""
        kind = type(instance)
        for name, value in own_attributes(instance).items():
            base = next((base for base in kind.__mro__ if name in vars(base)), None)
            if name == "_compiled_call_impl":  # as `Module.compile` leaves it
                hides = value is not None and not self.compiles
            else:
                member = vars(base)[name] if base and _file_of(base) in self.trusted else None
                hides = type(member) in (FunctionType, staticmethod, classmethod)
            if (base and self.is_foreign(value)) or (hides and name not in self.rebound and "*" not in self.rebound):
                yield name

    def is_foreign(self, value: object) -> bool:
        """Whether it is a function from a file of the project that was not measured, such as the trainer's."""
        if type(function := _unbound(value)) is not FunctionType:
            return False
        file, module = function.__code__.co_filename, str(function.__globals__.get("__name__"))
        if file in self.trusted or _file_of(function) in self.trusted or module.partition(".")[0] in _DECORATING:
            return False
        return home(file) == "local" or module == "__main__"

    def _replaces(
        self, value: object, statement: ast.FunctionDef | ast.ClassDef, namespace: Namespace, stores: Counter[str]
    ) -> bool:
        """Whether it is not what the statement made. A decorator may have made anything but the trainer's code."""
        if self.is_foreign(value):
            return True
        decorators = {ast.unparse(decorator) for decorator in statement.decorator_list}
        if decorators - {"staticmethod", "classmethod"} or stores[statement.name] > 1 or "*" in self.rebound:
            return False
        layers = _layers(value)
        if any(map(_is_compiled, layers)):
            return True
        if not callable(layers[-1]) or statement.name.startswith("__"):  # a metaclass may have put it there
            return False
        file = _file_of(layers[-1])
        if file is None and isinstance(layers[-1], type):  # a class need not know its module
            return False
        own = getattr(layers[-1], "__name__", None) == statement.name
        return not own if file == namespace["__file__"] else file not in self.trusted

    def _in_import(self, statement: ast.ImportFrom, namespace: Namespace, stores: Counter[str]) -> Iterator[str]:
        if statement.level and not namespace.get("__package__"):  # a lazy module has taken the place of its own
            return
        origin = "." * statement.level + (statement.module or "")
        module = sys.modules.get(importlib.util.resolve_name(origin, namespace.get("__package__")))
        for alias in statement.names:
            name = alias.asname or alias.name
            value = namespace.get(name)
            there = own_attributes(module).get(alias.name, value)
            if name in self.rebound or there is value or not callable(value):
                continue
            # The other module may have been patched after this one took the name, and then this is the original.
            renamed = getattr(_layers(value)[-1], "__name__", alias.name) not in (alias.name, _name_of(there))
            plain = stores[name] == 1 and "*" not in self.rebound and alias.name not in self.rebound
            if self.is_foreign(value) or (plain and (renamed or _is_compiled(value))):
                yield name

    def _in_class(self, statement: ast.ClassDef, found: type, namespace: Namespace) -> Iterator[str]:
        stores = Counter(stored_names(statement.body))
        methods = {node.name: node for node in statement.body if isinstance(node, ast.FunctionDef)}
        for name, value in list(vars(found).items()):
            if self.is_foreign(value):
                yield name
            elif name in self.rebound or "*" in self.rebound or statement.decorator_list:
                continue
            elif name in methods:
                if type(found) in (type, ABCMeta) and self._replaces(value, methods[name], namespace, stores):
                    yield name
            elif name not in stores and not name.startswith("_") and self._overrides(found, name):
                yield name

    def _overrides(self, owner: type, name: str) -> bool:
        """Whether a constant or a compiled function of this class hides what a measured base gives it."""
        value, base = vars(owner)[name], next((base for base in owner.__mro__[1:] if name in vars(base)), None)
        if base is None or type(owner) is not type or _file_of(base) not in self.trusted:
            return False
        return _is_compiled(value) or (type(value) in _SCALARS and not is_same(vars(base)[name], value))


def hidden_variables(namespace: Namespace, variables: Collection[str]) -> Iterator[str]:
    """A module that answers `envs.NAME` from the environment, as vLLM's does, no longer can once NAME is assigned."""
    if "__getattr__" in namespace:
        for name in sorted(namespace.keys() & variables):
            text, word = sources.content(namespace["__file__"]), re.escape(name.encode())
            stored = rb"^%b\s*:|^\s*%b\s*=|import.*\b%b\b|globals\(\)|setattr\(" % (word, word, word)
            if re.search(rb"""["']%b["']""" % word, text) and not re.search(stored, text, re.MULTILINE):
                yield name


def names_in_torch(tree: ast.Module) -> set[str]:
    """The full names of what this source takes from torch, such as `torch.nn.functional.silu`."""
    full = {"torch": "torch"}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            full |= {alias.asname: alias.name for alias in node.names if alias.asname}
        elif isinstance(node, ast.ImportFrom) and not node.level:
            full |= {alias.asname or alias.name: f"{node.module}.{alias.name}" for alias in node.names}

    def spelt(node: ast.AST) -> str:
        if isinstance(node, ast.Attribute):
            return f"{spelt(node.value)}.{node.attr}"
        return full.get(node.id, "") if isinstance(node, ast.Name) else ""

    return {name for name in map(spelt, ast.walk(tree)) if name.startswith("torch.")}


def may_be_patched(namespace: Namespace) -> bool:
    """A quick look at a library's module, to spare reading the source of nearly all of them."""
    path, suspects = namespace["__file__"], set()
    for name, value in members(namespace):
        if not (type(value) is FunctionType or type(value) in _BINDERS or issubclass(type(value), type)):
            continue
        if type(value := _unbound(value)) is FunctionType and _is_local(value):
            return True
        file = _file_of(_layers(value)[-1])
        if _is_compiled(value) or (file and file != path and _is_strange(file, path)):
            suspects.add(name.rpartition(".")[2].encode())
    defined = re.findall(rb"^\s*(?:def|class) (\w+)", sources.content(path), re.MULTILINE) if suspects else ()
    return not suspects.isdisjoint(defined)


@functools.lru_cache(maxsize=1 << 16)
def _is_strange(file: str, path: str) -> bool:
    return home(file) != "stdlib" and package_of(file) != package_of(path)


def _is_local(function: FunctionType) -> bool:
    return home(function.__code__.co_filename) == "local" or function.__globals__.get("__name__") == "__main__"


def _unbound(value: object) -> Any:
    while type(value) in _BINDERS:
        value = getattr(value, _BINDERS[type(value)])
    return value


def _layers(value: object) -> list[Any]:
    """It and what it wraps, outermost first. A profiler's wrapper changes no arithmetic."""
    layers = [_unbound(value)]
    while len(layers) < _MOST_WRAPPERS and (inner := own_attributes(layers[-1]).get("__wrapped__")):
        layers.append(_unbound(inner))
    return layers


def _is_compiled(value: object) -> bool:
    """By torch.compile, which fuses, and so rounds elsewhere. `torch.compiler.disable` leaves a mark of its own."""
    own = own_attributes(_unbound(value))
    return "_torchdynamo_orig_callable" in own and not own.get("_torchdynamo_disable")


def _name_of(value: object) -> str | None:
    inner = _layers(value)[-1]
    return inner.__name__ if isinstance(inner, FunctionType | BuiltinFunctionType | type) else None


def _file_of(value: object) -> str | None:
    if type(value) is FunctionType:
        file = value.__globals__.get("__file__", value.__code__.co_filename)
    else:
        module = sys.modules.get(str(vars(value).get("__module__"))) if issubclass(type(value), type) else None
        file = own_attributes(module).get("__file__")
    return file if isinstance(file, str) else None
