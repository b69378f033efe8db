"""Compares the data in this process's modules with what the ranks held."""

import ast
import dataclasses
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

from epgate.harness.provenance.module_source import ModuleSource, rebound_names
from epgate.harness.provenance.values import digest, members
from epgate.receipts.schema import Values


class Change(NamedTuple):
    name: str
    sure: bool  # False where it may be only the state that the module keeps for itself


def changes(values: Values, namespace: Mapping[str, Any], rebound: Collection[str]) -> Iterator[Change]:
    """`rebound` holds the names that the subject's own sources may change."""
    if getattr(namespace.get("__spec__"), "_initializing", False):
        return
    here = dict(members(namespace))
    now = {name: digest(here[name]) for name, then in values.digests if name in here and digest(here[name]) != then}
    if not now:
        return
    tree = ModuleSource(namespace["__file__"]).tree
    rebound = {*rebound, *rebound_names([tree])}
    for name in now:
        last, first = name.rpartition(".")[2], _first_value(tree.body, name)
        has_setter = last in rebound
        if has_setter and now[name] == _digest_of(first):
            continue  # as it was imported; the subject will set it when it runs
        # An object that was made from nothing may be a registry, which other modules fill through its methods.
        registry = isinstance(first, ast.Call) and not dataclasses.is_dataclass(type(here[name]))
        kept = has_setter or values.in_library
        yield Change(name, sure=not ((kept and last.startswith("_")) or ((kept or registry) and _is_empty(first))))


def _first_value(body: list[ast.stmt], name: str) -> ast.expr | None:
    owner, _, rest = name.partition(".")
    for node in body:
        match node:
            case ast.ClassDef(found) if found == owner:
                return _first_value(node.body, rest)
            case ast.Assign([ast.Name(found)], value) | ast.AnnAssign(ast.Name(found), _, value) if found == name:
                return value
    return None


def _digest_of(node: ast.expr | None) -> str | None:
    try:
        return digest(ast.literal_eval(node)) if node else None
    except (ValueError, TypeError):
        return None


def _is_empty(node: ast.expr | None) -> bool:
    """Whether it is there to be filled."""
    match node:
        case ast.Constant(None) | ast.Dict([]) | ast.List([]) | ast.Call(_, [], []):
            return True
    return False
