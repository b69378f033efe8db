"""Is a buffer destroyed exactly once, newest first, and still owned after a `destroy` that raised?

Failures are injected into the class of the subject's `buffer`, on every rank alike. Instances may share one buffer.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NoReturn
from unittest.mock import Mock, patch

from epgate.gates.core.case import Case, CaseBuilder
from epgate.gates.core.context import Abandoned, NotMeasured, RankContext, SubjectError
from epgate.gates.core.driver import Instance, batch_of, driver_of
from epgate.subjects.lifetime import run_cleanups


def _fail(*_: object, **__: object) -> NoReturn:
    raise RuntimeError("a failure that the gate injected")


@contextmanager
def _replaced(cls: type, name: str, function: Callable[..., object]) -> Iterator[None]:
    with ExitStack() as stack:
        try:
            stack.enter_context(patch.object(cls, name, function))
        except (TypeError, AttributeError) as error:
            raise NotMeasured(f"no failure can be injected into {cls.__name__}: wrap it in a Python class") from error
        yield


class _Buffers:
    """Records each `destroy`, by the buffer's number in order of allocation, and fails the one that it is told to."""

    def __init__(self, context: RankContext, patches: ExitStack) -> None:
        self.context, self.patches = context, patches
        self.all: list[Any] = []
        self.calls: list[int] = []
        self.failing: int | None = None

    def open(self) -> Any:
        subject = self.context.open()
        buffer = self.context.call("setup", getattr, subject, "buffer", None)
        destroy = getattr(type(buffer), "destroy", None)
        if not callable(destroy):
            way_out = 'declare limits = {"buffer": False}'
            if "cleanup-registry" in self.context.declared.features:
                way_out = 'do not declare "cleanup-registry"'
            self.context.check.fail("setup", f"there is no `buffer` with a `destroy` method; without one, {way_out}")
            raise Abandoned
        if not self.all:
            self.patches.enter_context(_replaced(type(buffer), "destroy", lambda one: self._destroy(destroy, one)))
        if self._number(buffer) < 0:
            self.all.append(buffer)
        return subject

    def use(self, subject: Any) -> None:
        Instance(self.context, subject=subject).call(batch_of(self.context.spec)).run()

    def expect(self, what: str, function: Callable[[], object], calls: list[int], failing: int | None = None) -> None:
        """`function` destroys exactly these buffers in this order, and raises only if one of them fails."""
        self.calls, self.failing, raised = [], failing, False
        try:
            self.context.call("close", function)
        except SubjectError:
            if failing is None:
                raise
            raised = True
        self.failing = None
        hint = " A buffer is lost." if len(self.calls) < len(calls) else ""
        hint += " The buffer -1 was never allocated." if -1 in self.calls else ""
        problem = f"{what} called destroy() on the buffers {self.calls}, numbered as allocated; required {calls}.{hint}"
        if self.context.check.that("close", self.calls == calls, problem):
            self.context.check.that("close", raised or failing is None, f"{what} hid the failure of destroy()")

    @property
    def newest_first(self) -> list[int]:
        return list(reversed(range(len(self.all))))

    def _number(self, buffer: Any) -> int:
        return next((number for number, known in enumerate(self.all) if known is buffer), -1)

    def _destroy(self, destroy: Callable[[Any], object], buffer: Any) -> object:
        self.calls.append(number := self._number(buffer))
        if number == self.failing:
            _fail()
        return destroy(buffer) if number >= 0 else None


def _close_each(*subjects: Any) -> None:
    for subject in subjects:
        if hasattr(subject, "close"):
            subject.close()


def _close(buffers: _Buffers) -> None:
    first, second = buffers.open(), buffers.open()
    # A shared buffer, like that of a subject with no `close`, may last until the cleanup.
    is_private = len(buffers.all) == 2 and hasattr(first, "close")
    buffers.expect("close() of the newer instance", partial(_close_each, second), [1] if is_private else [])
    buffers.use(first)
    if is_private:
        buffers.expect("close(), with destroy() failing,", first.close, [0], failing=0)
        buffers.expect("close(), after a destroy() that raised,", first.close, [0])

    def finish() -> None:
        _close_each(first)
        run_cleanups()

    buffers.expect("a last close(), and then the cleanup,", finish, [] if is_private else buffers.newest_first)


def _reset(buffers: _Buffers) -> None:
    subjects = [buffers.open() for _ in range(3)]
    order, middle = buffers.newest_first, len(buffers.all) // 2
    buffers.expect(
        f"the cleanup, with buffer {order[middle]} failing,", run_cleanups, order[: middle + 1], order[middle]
    )
    buffers.expect("the cleanup's second attempt", run_cleanups, order[middle:])
    buffers.expect("close(), after the cleanup,", partial(_close_each, *subjects), [])
    subject = buffers.open()
    if buffers.context.check.that("setup", len(buffers.all) > len(order), "a new instance has a destroyed buffer"):
        buffers.use(subject)


def _failed_allocation(buffers: _Buffers) -> None:
    buffers.open()
    buffers.expect("the cleanup", run_cleanups, [0])
    allocate = Mock(side_effect=_fail)
    with _replaced(type(buffers.all[0]), "__init__", allocate):
        try:
            buffers.open()
            buffers.context.check.fail("setup", "a new instance was made, although no buffer could be allocated")
        except SubjectError:
            if not allocate.called:
                raise  # it failed for a reason of its own, so nothing was learnt about a failed allocation
    buffers.expect("the cleanup, after an allocation that failed,", run_cleanups, [])


_SCRIPTS = {"close": _close, "context reset": _reset, "failed allocation": _failed_allocation}


def cases(builder: CaseBuilder) -> Iterator[Case]:
    for name in _SCRIPTS if "cleanup-registry" in builder.declared.features else ("close",):
        yield builder.case(name, sizes=driver_of(builder.declared.kind).sizes("reopen", builder))


def run(context: RankContext) -> None:
    # Whatever earlier cases left is not this case's business.
    context.call("close", run_cleanups)
    with ExitStack() as patches:
        _SCRIPTS[context.case.label](_Buffers(context, patches))
