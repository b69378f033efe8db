"""Is a buffer destroyed exactly once, and still owned after a `destroy` that raised?

Failures are injected into the class of the subject's `buffer`, on every rank alike.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from typing import Any
from unittest.mock import patch

from epgate.gates.case import Case, Setting
from epgate.gates.redundant.flights import Whole
from epgate.gates.redundant.inputs import sized, wired, wired_batch
from epgate.gates.redundant.loaded import Loaded, open_subject
from epgate.gates.trial import Abandoned, NotMeasured, SubjectError, Trial
from epgate.subjects import lifetime

REGISTRY = "cleanup-registry"


class InjectedFailure(RuntimeError):
    pass


class _Watch:
    """Records each `destroy`, by the buffer's number in order of opening, and fails those that it is told to."""

    def __init__(self, trial: Trial, patches: ExitStack) -> None:
        self.trial, self.patches = trial, patches
        self.buffers: list[Any] = []
        self.calls: list[int] = []
        self.failing: set[int] = set()

    def open(self) -> Any:
        subject = open_subject(self.trial)
        buffer = self.trial.call("setup", getattr, subject, "buffer", None)
        if not callable(getattr(type(buffer), "destroy", None)):
            self.trial.check.fail(
                "setup", 'there is no `buffer` with a `destroy` method; without one, declare limits = {"buffer": False}'
            )
            raise Abandoned
        if not self.buffers:
            destroy = type(buffer).destroy
            self.patches.enter_context(self.patched(type(buffer), "destroy", lambda one: self._destroy(destroy, one)))
        self.buffers.append(buffer)
        return subject

    @staticmethod
    def patched(cls: type, name: str, function: Callable[..., object]) -> ExitStack:
        stack = ExitStack()
        try:
            stack.enter_context(patch.object(cls, name, function))
        except (TypeError, AttributeError) as error:
            raise NotMeasured(f"no failure can be injected into {cls.__name__}: wrap it in a Python class") from error
        return stack

    def _destroy(self, destroy: Callable[[Any], object], buffer: Any) -> object:
        number = next((at for at, known in enumerate(self.buffers) if known is buffer), -1)
        self.calls.append(number)
        if number in self.failing:
            raise InjectedFailure("destroy failed")
        return destroy(buffer) if number >= 0 else None

    def expect(self, what: str, function: Callable[[], object], calls: list[int], failing: int | None = None) -> None:
        """`function` destroys exactly these buffers in this order, and raises only if one of them fails."""
        self.calls, self.failing, raised = [], {failing} if failing is not None else set(), False
        try:
            self.trial.call("close", function)
        except SubjectError:
            if failing is None:
                raise
            raised = True
        self.failing = set()
        check = self.trial.check
        check.that("close", raised or failing is None, f"{what} hid the failure of destroy()")
        lost = " The buffer is lost." if len(self.calls) < len(calls) else ""
        problem = f"{what} called destroy() on the buffers {self.calls}, numbered as opened; required {calls}.{lost}"
        check.that("close", self.calls == calls, problem)


def _close(watch: _Watch) -> None:
    trial, subject = watch.trial, watch.open()
    experts = wired(trial.scene)
    Whole(Loaded(trial, subject, experts.weights), wired_batch(trial.scene, experts)).combine()
    watch.expect("close(), with destroy() failing,", lambda: subject.close(), [0], failing=0)
    watch.expect("close(), after a destroy() that raised,", lambda: subject.close(), [0])
    watch.expect("close(), once more,", lambda: subject.close(), [])
    watch.expect("the cleanup, after close(),", lifetime.run_cleanups, [])


def _reset(watch: _Watch) -> None:
    subjects = [watch.open() for _ in range(3)]
    watch.expect("the cleanup, with buffer 1 failing,", lifetime.run_cleanups, [2, 1], failing=1)
    watch.expect("the cleanup's second attempt", lifetime.run_cleanups, [1, 0])
    watch.expect("close(), after the cleanup,", lambda: [subject.close() for subject in subjects], [])


def _failed_allocation(watch: _Watch) -> None:
    def fail(*_: object, **__: object) -> None:
        raise InjectedFailure("allocation failed")

    watch.open()
    built = False
    with watch.patched(type(watch.buffers[0]), "__init__", fail), suppress(SubjectError):
        open_subject(watch.trial)
        built = True
    watch.trial.check.that("setup", not built, "the constructor hid the failure of its buffer's allocation")
    watch.expect("the cleanup, after an allocation that failed,", lifetime.run_cleanups, [0])


_SCRIPTS = {"close": _close, "context reset": _reset, "failed allocation": _failed_allocation}


def cases(setting: Setting) -> Iterator[Case]:
    for name in _SCRIPTS if REGISTRY in setting.declared.features else ("close",):
        yield sized(setting, name, script=name)


def run(trial: Trial) -> None:
    # Whatever earlier cases left is not this case's business.
    trial.call("close", lifetime.run_cleanups)
    with ExitStack() as patches:
        _SCRIPTS[trial.params["script"]](_Watch(trial, patches))
