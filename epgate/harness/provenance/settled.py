"""Which top-level names get the same value in every honest process, as far as the sources can tell.

A name is settled if only literals, bound files, bound variables and the plain parts of the standard library go into
it. Anything else, such as a rank, a host's name or a call into torch, may differ. Doubt always unsettles a name.
"""

import ast
import copy
import functools
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

from epgate.harness.provenance import variables
from epgate.harness.provenance.module_source import rebound_names, stored_names

Key = tuple[str, str]  # a module and one of its names. With no module, an attribute of anything.

_PLAIN_MODULES = {
    *("__future__", "abc", "collections", "configparser", "copy", "csv", "dataclasses", "enum", "functools"),
    *("itertools", "json", "math", "operator", "os", "pathlib", "re", "tomllib", "triton", "types", "typing", "yaml"),
}
_PLAIN_OF_OS = {"getenv", "environ", "fspath", "path", "join", "dirname", "abspath", "realpath"}
# Their answers depend on the process, the checkout's name, or the order of a set or a folder.
_LOCAL_NAMES = {"__name__", "__package__", "__spec__", "__import__", "id", "hash", "set", "frozenset", "input"}
_LOCAL_NAMES |= {"globals", "locals", "vars", "eval", "exec"}
_LOCAL_ATTRIBUTES = {"stat", "glob", "rglob", "iterdir", "home", "cwd", "owner", "name", "stem", "parts", "environb"}
_LOCAL_ATTRIBUTES |= {"exists", "is_file", "is_dir", "runtime", "knobs", "__version__"}
_READERS = {"open", "read_text", "read_bytes", "read"}
_DTYPE = re.compile(r"b?float\d*(_\w+)?|u?int\d*|bool|half|double|long")
_CONSTRUCTORS = ("__init__", "__post_init__", "__new__")


@dataclass
class _Statement:
    gives: set[Key] = field(default_factory=set)
    takes: set[Key] = field(default_factory=set)
    imports: set[str] = field(default_factory=set)  # names that only another of these sources can vouch for
    defines: set[str] = field(default_factory=set)
    variables: set[str] = field(default_factory=set)
    reads: bool = False
    local: bool = False


def settled_names(
    sources: Mapping[str, bytes], *, files_differ: bool = False, ignored: Collection[str] = ()
) -> dict[str, dict[str, bool]]:
    """For each of these modules, the names that it gives data to, and whether each is settled.

    `files_differ` says that the subject reads a file that is not bound. `ignored` holds patterns of variables.
    """
    read = {module: _read(module, source) for module, source in sources.items()}
    statements = [statement for found, _ in read.values() for statement in found]
    known = {name for statement in statements for name in statement.defines}
    known |= {name for module in sources for name in (*module.split("."), _top(module))}
    takers = defaultdict(list)
    for statement in statements:
        for key in statement.takes:
            takers[key].append(statement)
    waiting = [
        s
        for s in statements
        if s.local
        or (s.reads and files_differ)
        or not s.imports <= known
        or any(fnmatchcase(name, pattern) for name in s.variables for pattern in ignored)
    ]
    unsettled: set[Key] = set()
    while waiting:
        for key in waiting.pop().gives - unsettled:
            unsettled.add(key)
            waiting += takers[key]
    return {
        module: {name: (module, f"={name}") not in unsettled for name in names} for module, (_, names) in read.items()
    }


@functools.lru_cache(maxsize=4096)
def _read(module: str, source: bytes) -> tuple[list[_Statement], set[str]]:
    reader = _Reader(module)
    try:
        reader.body(ast.parse(source).body)
    except (SyntaxError, ValueError, RecursionError):
        return [], set()
    return reader.statements, reader.data


class _Reader:
    """`(module, "=NAME")` stands for the data in a name, and `("*", NAME)` for a change to it from anywhere."""

    def __init__(self, module: str) -> None:
        self._module = module
        self.statements: list[_Statement] = []
        self.data: set[str] = set()

    def body(self, body: Iterable[ast.stmt], owner: str = "") -> None:
        for node in body:
            match node:
                case ast.If(ast.Compare(ast.Name("__name__")) | ast.Name("TYPE_CHECKING"), _, otherwise):
                    self.body(otherwise, owner)
                case ast.ClassDef(name):
                    built = [n for n in node.body if not isinstance(n, ast.FunctionDef) or n.name in _CONSTRUCTORS]
                    self._add([*node.bases, *node.decorator_list, *built], [name])
                    self.body(node.body, f"{owner}{name}.")
                case ast.FunctionDef(name) | ast.AsyncFunctionDef(name):
                    self._add([node], [] if name.startswith("__") else [name], owner)
                    if any("autotune" in ast.unparse(decorator) for decorator in node.decorator_list):
                        self._add(node.decorator_list, [name], owner, data=True)
                case ast.Import(aliases) | ast.ImportFrom(_, aliases):
                    for alias in aliases:
                        one = copy.copy(node)
                        one.names = [alias]
                        self._add([one], stored_names([alias]), imported=True)
                case ast.Assign([ast.Name(name)], ast.Set(items)):  # what is made from it may depend on its order
                    self._add(items, [name], owner, data=True)
                    self.statements.append(_Statement({(self._module, name), ("", name)}, local=True))
                case _:
                    calls = (call for call in ast.walk(node) if isinstance(call, ast.Expr))
                    given = [a for call in calls for a in getattr(call.value, "args", ()) if isinstance(a, ast.Name)]
                    self._add([node], [*stored_names([node]), *(name.id for name in given)], owner, data=True)

    def _add(
        self,
        nodes: Iterable[ast.AST],
        names: Iterable[str],
        owner: str = "",
        data: bool = False,
        imported: bool = False,
    ) -> None:
        statement, nodes = _Statement(), list(nodes)
        for node in nodes:
            self._visit(node, statement, frozenset())
        changed = {("*", name) for name in rebound_names(nodes)}
        statement.gives |= changed
        for name in names:
            keys = {("", name), *([(self._module, name)] if data or not owner else [])}  # a method is only an attribute
            statement.defines |= set() if imported else {name}
            keys |= {(self._module, f"={owner}{name}")} if data else set()
            statement.gives |= keys
            self.statements.append(_Statement(keys, {("*", name)}))
            self.data |= {owner + name} if data else set()
        self.statements.append(statement)

    def _visit(self, node: ast.AST, statement: _Statement, own: frozenset[str]) -> None:
        """`own` holds the local variables of the functions round it."""
        inner: Iterable[ast.AST] = _evaluated(node)
        match node:
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.Lambda():
                parts = list(ast.walk(node))
                own |= {part.arg for part in parts if isinstance(part, ast.arg)}
                own |= {part.id for part in parts if isinstance(part, ast.Name) and isinstance(part.ctx, ast.Store)}
                own -= {name for part in parts if isinstance(part, ast.Global) for name in part.names}
            case ast.Import(aliases):
                others = [alias.name for alias in aliases if not _is_plain(alias.name)]
                statement.imports |= {part for name in others for part in (_top(name), name.rpartition(".")[2])}
                statement.local |= any(a.asname and a.name.split(".")[0] == "os" for a in aliases)
            case ast.ImportFrom(module, aliases, level) if level or not _is_plain(module or ""):
                statement.imports |= {alias.name for alias in aliases} | (set() if level else {_top(module or "")})
                statement.takes |= {("", alias.name) for alias in aliases}
            case ast.ImportFrom(module, aliases):
                unknown = {alias.name for alias in aliases} - (_PLAIN_OF_OS - {"environ"})
                statement.local |= str(module).split(".")[0] == "os" and bool(unknown)
            case ast.Constant(str(text)) if re.fullmatch(r"[A-Z]\w+", text):
                statement.variables.add(text)
                statement.local |= variables.is_incidental(text) or variables.holds_secret(text, "?" * 32)
            case ast.Constant(str(text)):
                statement.local |= bool(re.match(r"~/|/\w+/", text))  # a file of this machine
            case ast.Name(name, ast.Load()) if name not in own:
                statement.takes.add((self._module, name))
                statement.local |= name in _LOCAL_NAMES
                statement.reads |= name in _READERS
            case ast.Compare(left, _, others):  # the order of a set does not matter here, nor a variable's peers
                parts = [
                    left,
                    *(p for other in others for p in (other.elts if isinstance(other, ast.Set) else [other])),
                ]
                inner = [part for part in parts if not _is_environ(part)]
            case ast.Set() | ast.SetComp():
                statement.local = True
            case ast.Subscript(value, key) if _is_environ(value):
                inner = [key]
            case ast.Attribute(value, "get" | "setdefault") if _is_environ(value):
                inner = []
            case ast.Attribute(ast.Name("torch"), name) if _DTYPE.fullmatch(name):
                inner = []
            case ast.Attribute(value, name):
                root = _root(value)
                statement.local |= name in _LOCAL_ATTRIBUTES or _is_environ(node)
                statement.local |= root == "os" and name not in _PLAIN_OF_OS
                statement.reads |= name in _READERS
                statement.takes |= set() if root in _PLAIN_MODULES else {("", name)}
        for child in inner:
            self._visit(child, statement, own)


def _is_plain(module: str) -> bool:
    return module.partition(".")[0] in _PLAIN_MODULES


def _top(module: str) -> str:
    """With a dot, so that no other name is taken for it."""
    return module.partition(".")[0] + "."


def _is_environ(node: ast.AST) -> bool:
    return isinstance(node, ast.Attribute) and node.attr == "environ"


def _root(node: ast.AST) -> str:
    while isinstance(node, ast.Attribute):
        node = node.value
    return node.id if isinstance(node, ast.Name) else ""


def _evaluated(node: ast.AST) -> Iterator[ast.AST]:
    """Its children, less the annotations."""
    for name, value in ast.iter_fields(node):
        if name not in ("annotation", "returns"):
            yield from (item for item in (value if isinstance(value, list) else [value]) if isinstance(item, ast.AST))
