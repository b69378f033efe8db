import pytest

from epgate.subjects.lifetime import Registry


@pytest.fixture
def log():
    return []


def test_cleanups_run_newest_first_and_once(log):
    registry = Registry()
    first, *_ = [registry.own(lambda name=name: name, log.append) for name in "abc"]
    registry.run()
    registry.run()
    first.release()
    assert log == ["c", "b", "a"]
    with pytest.raises(RuntimeError, match="destroyed"):
        _ = first.value


def test_a_failed_allocation_registers_nothing(log):
    registry = Registry()
    with pytest.raises(ZeroDivisionError):
        registry.own(lambda: 1 / 0, log.append)
    registry.run()
    assert (len(registry), log) == (0, [])


def test_a_failed_destroy_keeps_its_buffer_and_all_older_ones(log):
    registry, failures = Registry(), ["b"]

    def destroy(name):
        log.append(name)
        if name in failures:
            failures.remove(name)
            raise OSError("busy")

    owned = [registry.own(lambda name=name: name, destroy) for name in "abc"]
    with pytest.raises(OSError, match="busy"):
        registry.run()
    assert (len(registry), owned[1].value) == (2, "b")
    registry.run()
    assert log == ["c", "b", "b", "a"]


def test_a_cleanup_may_release_an_older_resource(log):
    registry = Registry()
    older = registry.own(lambda: "older", log.append)
    registry.own(lambda: older, lambda other: other.release())
    registry.run()
    assert (len(registry), log) == (0, ["older"])
