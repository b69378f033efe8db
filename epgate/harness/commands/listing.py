"""`epgate list`"""

from collections.abc import Sequence
from contextlib import closing

from rich.console import Console

from epgate.gates.core.catalogue import GATES, ROUTINGS, Gate
from epgate.harness.errors import UsageError
from epgate.harness.inputs.models import PRESETS
from epgate.harness.ranks import launched
from epgate.harness.views.text import say, say_table
from epgate.subjects.registry import BUILT_IN, DEFAULT


def listing() -> None:
    """List the subjects and whether they can run here, the gates, the routings and the model presets."""
    if launched.rank():
        return
    sections: dict[str, Sequence[tuple[str, ...]]] = {
        "Subjects (* is in the default run)": [(name + "*" * (name in DEFAULT), *rest) for name, *rest in _subjects()],
        "\nGates": [(gate.name, f"{gate.question} ({_applies_to(gate)})") for gate in GATES],
        "\nRoutings": list(ROUTINGS.items()),
        "\nPresets": [(name, "H={}, E={}, K={}, I={}".format(*model.shape)) for name, model in PRESETS.items()],
    }
    console = Console(highlight=False)
    for heading, rows in sections.items():
        say(console, heading, "bold")
        say_table(console, [(f"  {name}", *rest) for name, *rest in rows])


def _applies_to(gate: Gate) -> str:
    return "; ".join(filter(None, [", ".join(gate.kinds), gate.feature and f"feature {gate.feature}", gate.device]))


def _subjects() -> list[tuple[str, str, str]]:
    from epgate.harness.provenance.spec import parse
    from epgate.harness.ranks.cluster import Cluster
    from epgate.harness.ranks.messages import RECIPE_REFUSED
    from epgate.harness.run.probe import Probe
    from epgate.harness.run.request import DEFAULT_TOKENS, Request
    from epgate.harness.run.signing import scrubbed_environment
    from epgate.subjects.protocols import Geometry

    model = PRESETS["qwen3-30b"]  # a geometry that every library takes
    geometry = Geometry(model.hidden, model.experts, model.top_k, model.intermediate, DEFAULT_TOKENS)
    rows = []
    with closing(Cluster(scrubbed_environment())) as cluster:
        for name in BUILT_IN:
            try:
                probe = Probe(cluster, parse(name), Request())
            except UsageError as error:
                rows.append((name, "", f"cannot run here: {error}"))
                continue
            declared = probe.subject.declared
            if declared is None:
                rows.append((name, "", f"cannot run here: {probe.subject.crash}"))
                continue
            reasons = {
                device: probe.obstacle(8, geometry, device) for device in declared.limits.devices or ("cpu", "cuda")
            }
            able = [device for device, reason in reasons.items() if not reason or reason.startswith(RECIPE_REFUSED)]
            state = f"runs here on {' and '.join(able)}" if able else f"cannot run here: {next(iter(reasons.values()))}"
            rows.append((name, declared.kind, state))
    return rows
