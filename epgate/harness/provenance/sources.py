"""What the text of a source file says that it depends on."""

import ast
import importlib.util
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

NATIVE = (".c", ".cc", ".cpp", ".cxx", ".cu", ".cuh", ".h", ".hh", ".hpp", ".inl")
_INCLUDE = re.compile(rb'^\s*#\s*include\s*["<]([^">\0]+)[">]', re.MULTILINE)
_VARIABLE = re.compile(rb"""\b(?:environ(?:\.get\(|\[)|getenv\s*\()\s*["'](\w+)["']""")
_MAKE_USE = re.compile(rb"\$[({]([A-Z]\w*)[)}]|^\s*ifn?def\s+(\w+)", re.MULTILINE)
_INCLUDE_FOLDER = re.compile(rb"""(?<![\w-])-(?:I|isystem|iquote) *["']?([^\s"'$]+)(?![^\s"'])""")
_WILDCARD = re.compile(rb"\$[({]wildcard\s+([^$(){}]+)[)}]")
_MAKE_DEFINITION = re.compile(rb"^(\w+)\s*:?=", re.MULTILINE)


def _statements(node: ast.AST) -> Iterator[ast.AST]:
    """Expressions are nine tenths of a tree, and hold no statement."""
    yield node
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, ast.expr):
            yield from _statements(child)


def imports(source: bytes, package: str) -> set[str]:
    """Every module that an import statement in this source could mean, parents included."""
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):
        return set()
    names = set()
    for node in _statements(tree):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            try:
                parent = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            except ImportError:
                continue
            names |= {f"{parent}.{alias.name}" for alias in node.names}
    return {name.rsplit(".", cut)[0] for name in names for cut in range(name.count(".") + 1)}


def headers(path: str, source: bytes, folders: Sequence[str]) -> Iterator[str]:
    """The files that an `#include` of this one could mean, whether or not they are there."""
    for name in _INCLUDE.findall(source):
        yield from (os.path.join(folder, os.fsdecode(name)) for folder in (os.path.dirname(path), *folders))


def include_folders(path: str) -> list[str]:
    """Those that a makefile or a build.ninja spells out."""
    return [os.path.join(os.path.dirname(path), os.fsdecode(name)) for name in _INCLUDE_FOLDER.findall(content(path))]


def wildcards(path: str) -> list[str]:
    """The patterns that a makefile spells out."""
    return [os.fsdecode(word) for found in _WILDCARD.findall(content(path)) for word in found.split()]


def make_variables(path: str) -> set[str]:
    """Those that a makefile takes from the environment."""
    text = content(path)
    used = {name for names in _MAKE_USE.findall(text) for name in names if name}
    return {name.decode() for name in used - set(_MAKE_DEFINITION.findall(text))}


def variables(source: bytes) -> set[str]:
    """Those that Python or C source names outright, even in a branch that did not run."""
    return {name.decode() for name in _VARIABLE.findall(source)}


def words(argument: str) -> list[str]:
    """An argument may be a whole command for a shell."""
    return [argument] if " " not in argument or os.path.exists(argument) else argument.split()


def source_of(path: str) -> str:
    """The source that a cached .pyc stands for. Any other file stands for itself."""
    folder, name = os.path.split(path)
    if os.path.basename(folder) == "__pycache__" and name.endswith(".pyc"):
        return os.path.join(os.path.dirname(folder), name.split(".")[0] + ".py")
    return path


def content(path: str) -> bytes:
    try:
        return Path(path).read_bytes()
    except OSError:
        return b""
