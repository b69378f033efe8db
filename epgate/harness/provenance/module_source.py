"""Compares a loaded module with its source file, without running the file again.

Python keeps no record of the text that it imported. It does keep each function's bytecode, and the values that the
module's statements left behind.
"""

import ast
import importlib.util
import sys
import warnings
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

from epgate.harness.provenance import bytecode
from epgate.harness.provenance.places import home
from epgate.harness.provenance.values import own_attributes

_UNKNOWN = object()
_SCALARS = (bool, int, float, complex, str, bytes, type(None))
_PURE = (
    ast.Constant,
    ast.Tuple,
    ast.List,
    ast.Dict,
    ast.Set,
    ast.UnaryOp,
    ast.BinOp,
    ast.operator,
    ast.unaryop,
    ast.Load,
)
_MUTATORS = ("update", "append", "extend", "add", "pop", "clear", "setdefault", "insert", "remove", "sort", "discard")


class ModuleSource:
    def __init__(self, path: str) -> None:
        self._path = path
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the import gave them already
            text = Path(path).read_bytes()
            self.tree = ast.parse(text)
            self._code = compile(text, path, "exec", dont_inherit=True)

    def differences(
        self,
        namespace: dict[str, Any],
        rebound: Collection[str],
        trusted: Collection[str],
        *,
        thorough: bool,
        subject: type | None = None,
    ) -> Iterator[str]:
        """The names that are not as the source has them.

        `rebound` names are changed by the subject's own code, and functions from `trusted` files may replace others.
        `thorough` also compares what honest code sometimes changes, for when a file is known to have been edited.
        """
        # An import hook, such as pytest's, may have rewritten the bytecode.
        if type(namespace.get("__loader__")) in (SourceFileLoader, type(None)):
            if bytecode.is_out_of_date(self._path):
                yield "its cached bytecode is out of date"
            codes: dict[str, list[CodeType]] = {}
            for code in _nested(self._code):
                codes.setdefault(code.co_qualname, []).append(code)
            for function in _functions([subject, *namespace.values()], namespace, set()):
                code = function.__code__
                if code.co_filename == namespace["__file__"] and code not in codes.get(code.co_qualname, ()):
                    yield code.co_qualname
        yield from _Statements(namespace, rebound, trusted, thorough, subject).differences(self.tree.body)


def rebound_names(trees: Iterable[ast.AST]) -> set[str]:
    """Names whose values these sources may change after giving them. A star stands for any."""
    found: set[str] = set()
    for node in (node for tree in trees for node in ast.walk(tree)):
        match node:
            case ast.Global(names):
                found.update(names)
            case ast.Attribute(_, name, ast.Store() | ast.Del()):
                found.add(name)
            case ast.Subscript(ast.Name(name) | ast.Attribute(_, name), _, ast.Store() | ast.Del()):
                found.add(name)
            case ast.Attribute(ast.Name(name) | ast.Attribute(_, name), method) if method in _MUTATORS:
                found.add(name)
            case ast.Call(ast.Name("setattr"), [_, ast.Constant(str(name)), _]):
                found.add(name)
            case ast.Call(ast.Name("setattr"), [ast.Name("self"), *_]):
                pass
            case ast.Call(ast.Name("globals" | "setattr" | "exec")) | ast.alias("*"):
                found.add("*")
    return found


class _Statements:
    """Holds the unconditional statements of a module and its classes against the values that are there."""

    def __init__(
        self,
        namespace: dict[str, Any],
        rebound: Collection[str],
        trusted: Collection[str],
        thorough: bool,
        subject: type | None,
    ) -> None:
        self._module, self._rebound, self._trusted = namespace, rebound, trusted
        self._thorough, self._subject = thorough, subject
        self._whole = namespace.get("__name__") != "__main__" and not getattr(
            namespace.get("__spec__"), "_initializing", False
        )
        self._unsure: set[str] = set()

    def differences(self, body: list[ast.stmt], owner: type | None = None) -> Iterator[str]:
        if "*" in self._rebound and not self._thorough:
            return
        scope: Mapping[str, Any] = self._module if owner is None else vars(owner)
        stores = Counter(stored_names(body))
        self._unsure |= {name for name, times in stores.items() if times > 1 and owner is None}
        prefix = f"{owner.__qualname__}." if owner else ""
        for statement in body:
            for name, expected in self._bindings(statement, owner):
                if stores[name] > 1 or name in self._rebound or (name.startswith("__") and not name.endswith("__")):
                    continue
                if name not in scope:
                    if (
                        self._whole
                        and (owner is None or type(owner) is type)
                        and not isinstance(statement, ast.AnnAssign)
                    ):
                        yield prefix + name
                elif not is_same(scope[name], expected) or not self._defined_alike(statement, scope[name]):
                    yield prefix + name
                elif isinstance(statement, ast.ClassDef):
                    given = self._subject if self._subject and self._subject.__qualname__ == prefix + name else None
                    for found in {scope[name] if isinstance(scope[name], type) else None, given}:
                        if found and found.__qualname__ == prefix + name:
                            yield from self._bases(statement, found)
                            yield from self.differences(statement.body, found)
        for name, value in scope.items() if owner and self._thorough and type(owner) is type else ():
            if not (name in stores or name in self._rebound or name.startswith("_")) and type(value) in _SCALARS:
                yield prefix + name

    def _bindings(self, statement: ast.stmt, owner: type | None) -> Iterator[tuple[str, object]]:
        match statement:
            case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, ast.expr() as value):
                # A metaclass may gather a table from the bases.
                gathered = owner and type(owner) is not type and isinstance(value, ast.Tuple | ast.List | ast.Dict)
                yield name, _UNKNOWN if gathered else self._value(value, owner)
            case ast.FunctionDef(name) | ast.ClassDef(name):
                yield name, _UNKNOWN
            case ast.Import(aliases) if self._thorough:
                yield from ((a.asname, sys.modules.get(a.name, _UNKNOWN)) for a in aliases if a.asname)
            case ast.ImportFrom(module, aliases, level) if self._thorough:
                name = importlib.util.resolve_name("." * level + (module or ""), self._module.get("__package__") or "_")
                there = getattr(sys.modules.get(name), "__dict__", None)
                for alias in (alias for alias in aliases if alias.name != "*"):
                    # If that module was never imported, then this statement never ran.
                    expected = _Missing() if there is None else there.get(alias.name, _UNKNOWN)
                    yield alias.asname or alias.name, _UNKNOWN if alias.name in self._rebound else expected

    def _value(self, node: ast.expr, owner: type | None = None) -> object:
        """Of an expression that has no effects and gives the same now as it did then."""
        parts = list(ast.walk(node))
        names = {
            part.id if isinstance(part, ast.Name) else part.attr
            for part in parts
            if isinstance(part, ast.Name | ast.Attribute)
        }
        changeable = names or any(isinstance(part, ast.List | ast.Dict | ast.Set) for part in parts)
        if not all(isinstance(part, (*_PURE, ast.Name, ast.Attribute)) for part in parts):
            return _UNKNOWN
        if (changeable and not self._thorough) or names & {*self._rebound, *self._unsure}:
            return _UNKNOWN
        try:
            value = eval(
                compile(ast.Expression(node), "", "eval"), dict(self._module), dict(vars(owner) if owner else {})
            )
        except Exception:  # the names that it needs are gone
            return _UNKNOWN
        return _UNKNOWN if isinstance(value, list | dict) and not value else value  # an empty one is there to be filled

    def _defined_alike(self, statement: ast.stmt, value: object) -> bool:
        if not isinstance(statement, ast.FunctionDef) or statement.decorator_list or type(value) is not FunctionType:
            return True
        if value.__globals__ is not self._module:  # it was patched
            file = value.__code__.co_filename
            return file in self._trusted or (home(file) != "local" and value.__globals__.get("__name__") != "__main__")
        defaults = value.__defaults__ or ()
        arguments = statement.args
        pairs = [*zip(defaults, arguments.defaults, strict=False)]
        pairs += [
            ((value.__kwdefaults__ or {}).get(a.arg), d)
            for a, d in zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True)
            if d
        ]
        return len(defaults) == len(arguments.defaults) and all(
            is_same(found, self._value(node)) for found, node in pairs
        )

    def _bases(self, statement: ast.ClassDef, found: type) -> Iterator[str]:
        for base in map(self._value, statement.bases):
            if isinstance(base, type) and base not in found.__mro__ and type(found) is type(base) is type:
                yield f"the bases of {found.__qualname__}"


class _Missing:
    """What a statement that never ran would have given. It equals nothing."""


def is_same(found: object, expected: object) -> bool:
    """False only where it is sure. A metaclass or a decorator may turn a value into one of another type."""
    if expected is _UNKNOWN or found is expected or (type(found) is BuiltinFunctionType and found == expected):
        return True
    if isinstance(expected, _Missing):
        return False
    if type(expected) in _SCALARS:
        return type(found) not in _SCALARS or repr(found) == repr(expected)
    if type(found) is not type(expected):
        return True
    if isinstance(found, tuple | list) and isinstance(expected, tuple | list):
        return len(found) == len(expected) and all(map(is_same, found, expected))
    if isinstance(found, dict) and isinstance(expected, dict):
        return found.keys() == expected.keys() and all(is_same(found[key], expected[key]) for key in found)
    return not (
        isinstance(found, FunctionType | BuiltinFunctionType | ModuleType | type) or type(found).__name__ == "dtype"
    )


def stored_names(body: Iterable[ast.AST]) -> Iterator[str]:
    """Each name that these statements bind or delete in their own scope, once for each time."""
    for node in body:
        match node:
            case (
                ast.FunctionDef(name)
                | ast.AsyncFunctionDef(name)
                | ast.ClassDef(name)
                | ast.Name(name, ast.Store() | ast.Del())
            ):
                yield name
            case ast.alias(name, other):
                yield other or name.partition(".")[0]
            case _:
                yield from stored_names(ast.iter_child_nodes(node))


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _functions(values: Iterable[Any], namespace: dict[str, Any], done: set[int]) -> Iterator[FunctionType]:
    """The module's functions, through its classes, decorators and tables."""
    for value in values:
        if id(value) in done:
            continue
        done.add(id(value))
        kind, inner = type(value), []
        if kind is FunctionType:
            if value.__globals__.get("__file__") == namespace["__file__"]:
                yield value
            inner = [*vars(value).values(), *map(_contents, value.__closure__ or ())]
        elif issubclass(kind, type):
            inner = list(vars(value).values()) if vars(value).get("__module__") == namespace.get("__name__") else []
        elif kind in (staticmethod, classmethod):
            inner = [value.__func__]
        elif kind is property:
            inner = [value.fget, value.fset]
        elif kind in (dict, list, tuple) and len(value) < 100 and value is not namespace.get("__builtins__"):
            inner = list(value.values() if kind is dict else value)
        elif callable(value) and not issubclass(kind, ModuleType):  # `functools.cache`, `triton.jit` and their like
            inner = [own_attributes(value).get(name) for name in ("__wrapped__", "fn", "func")]
        yield from _functions(inner, namespace, done)


def _contents(cell: Any) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return None
