"""The lifetime gate's failed allocation counts only if the injected failure was reached."""

import pytest
import torch

from epgate.gates.common import lifetime as gate
from epgate.gates.core.case import Case, RoutingSample
from epgate.gates.core.context import RankContext, SubjectError
from epgate.subjects import lifetime
from epgate.subjects.declaration import Declaration
from epgate.subjects.faults.lifetime import Staging
from epgate.subjects.protocols import Geometry


class Owner:
    def __init__(self, *_):
        self.buffer = lifetime.own(Staging, lambda buffer: buffer.destroy()).value


class OpensOnce(Owner):
    opened = False

    def __init__(self, *_):
        if OpensOnce.opened:
            raise RuntimeError("a reason of its own")
        OpensOnce.opened = True
        super().__init__()


def play(subject):
    case = Case("failed allocation", Geometry(8, 2, 1, 8, 1), RoutingSample("balanced"))
    declared = Declaration(kind="transport", features=("cleanup-registry",))
    gate.run(context := RankContext(case, 0, 0, 1, torch.device("cpu"), None, declared, subject, {}, lambda: None))
    return context.check


def test_only_the_injected_error_is_excused():
    check = play(Owner)
    assert check.elements and not check.findings
    with pytest.raises(SubjectError, match="a reason of its own"):
        play(OpensOnce)
