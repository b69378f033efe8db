"""The pytest plugin. pytest loads it in every project, so it imports the rest only on meeting `gate_tests`."""

from types import FunctionType
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from epgate.harness.pytest_items import GateTests


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("epgate")
    group.addoption("--epgate-out", metavar="DIR", help="Where receipts go.")
    group.addoption("--epgate-key", metavar="FILE", help="A private key or signer URI to sign receipts with.")
    group.addoption("--epgate-skip-not-measured", action="store_true", help="Skip, not fail, what cannot be measured.")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "epgate: a test from epgate.gate_tests")


@pytest.hookimpl(tryfirst=True)
def pytest_pycollect_makeitem(collector: pytest.Collector, name: str, obj: object) -> list[pytest.Item] | None:
    if type(obj) is not FunctionType or "epgate_tests" not in vars(obj):
        return None
    subject, options = vars(obj)["epgate_tests"]
    items = _gate_tests(collector.config).collect(collector, name, subject, options)
    for item in items:
        for mark in vars(obj).get("pytestmark", ()):
            item.add_marker(getattr(pytest.mark, mark.name).with_args(*mark.args, **mark.kwargs))
    return items


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node: Any) -> None:
    """Under xdist, the controller hears of each worker's receipts."""
    if output := getattr(node, "workeroutput", {}).get("epgate"):
        _gate_tests(node.config).receipts += output["receipts"]
        _gate_tests(node.config).paths += output["paths"]
        _gate_tests(node.config).problems += output["problems"]


def _gate_tests(config: pytest.Config) -> "GateTests":
    from epgate.harness.pytest_items import GateTests

    tests = config.pluginmanager.get_plugin("epgate-gate-tests")
    if not isinstance(tests, GateTests):
        config.pluginmanager.register(tests := GateTests(config), "epgate-gate-tests")
    return tests
