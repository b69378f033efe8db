"""Without its library, an adapter is not measured, and says what to install."""

import sys

import pytest

from epgate.harness.provenance.spec import load, parse
from epgate.subjects.protocols import Geometry


@pytest.mark.parametrize(
    "subject", ["transformers-eager", "transformers-grouped-mm", "transformers-ep", "torchtitan", "megatron"]
)
def test_it_names_the_extra(subject, monkeypatch):
    library = subject.split("-")[0]
    for name in {library, *(name for name in sys.modules if name.startswith(f"{library}."))}:
        monkeypatch.setitem(sys.modules, name, None)
    assert f"install epgate's `{library}` extra" in load(parse(subject)).unavailable("cpu", 2, Geometry(32, 4, 2, 8, 4))
