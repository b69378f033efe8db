"""Finds the seeded faults and sound subjects by reading their files. Like any subject, they load only in ranks."""

import ast
from dataclasses import dataclass
from pathlib import Path

import epgate

_FOLDER = Path(epgate.__file__).parent / "subjects" / "faults"


@dataclass(frozen=True)
class SeededSubject:
    module: str
    name: str
    what: str
    gate: str | None  # that must catch it; None for a sound subject
    world: int | None = None  # its file's `WORLD`: more ranks would only cost time

    @property
    def subject(self) -> str:
        return f"epgate.subjects.faults.{self.module}:{self.name}"


def seeded_subjects() -> list[SeededSubject]:
    found = []
    for path in sorted(_FOLDER.glob("*.py")):
        world = None
        for node in ast.parse(path.read_bytes()).body:
            match node:
                case ast.Assign(targets=[ast.Name(id="WORLD")], value=ast.Constant(value=int(stated))):
                    world = stated
            if not isinstance(node, ast.ClassDef):
                continue
            what = (ast.get_docstring(node) or "").partition("\n")[0]
            for mark in node.decorator_list:
                match mark:
                    case ast.Name(id="sound"):
                        found.append(SeededSubject(path.stem, node.name, what, None, world))
                    case ast.Call(func=ast.Name(id="fault"), args=[ast.Constant(value=str(gate))]):
                        found.append(SeededSubject(path.stem, node.name, what, gate, world))
    return found
