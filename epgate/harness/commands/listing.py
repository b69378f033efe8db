"""`epgate list`"""

from contextlib import closing

from rich.console import Console

from epgate.gates.core.catalogue import GATES, ROUTINGS
from epgate.harness.errors import UsageError
from epgate.harness.inputs.models import PRESETS
from epgate.harness.views.text import one_line, say
from epgate.subjects.registry import BUILT_IN, DEFAULT


def listing() -> None:
    """List the subjects and whether they can run here, the gates, the routings and the model presets."""
    console = Console(highlight=False)
    say(console, "Subjects (* is in the default run)", "bold")
    width = max(map(len, BUILT_IN)) + 3
    for name, kind, state in _subjects():
        say(console, one_line(f"  {name + '*' * (name in DEFAULT):<{width}}{kind:<11}{state}"))
    say(console, "\nGates", "bold")
    for gate in GATES:
        only = "".join(f"; {words}" for words in (gate.feature and f"feature {gate.feature}", gate.device) if words)
        say(console, f"  {gate.name:<20}{gate.question} ({', '.join(gate.kinds)}{only})")
    say(console, "\nRoutings", "bold")
    for name, meaning in ROUTINGS.items():
        say(console, f"  {name:<20}{meaning}")
    say(console, "\nPresets", "bold")
    for name, model in PRESETS.items():
        say(console, f"  {name:<20}H={model.hidden}, E={model.experts}, K={model.top_k}, I={model.intermediate}")


def _subjects() -> list[tuple[str, str, str]]:
    from epgate.harness.provenance.spec import parse
    from epgate.harness.ranks.cluster import Cluster
    from epgate.harness.run.probe import Probe
    from epgate.harness.run.request import DEFAULT_TIMEOUT, DEFAULT_TOKENS
    from epgate.harness.run.signing import scrubbed_environment
    from epgate.subjects.protocols import Geometry

    model = PRESETS["qwen3-30b"]  # a geometry that every library takes
    geometry = Geometry(model.hidden, model.experts, model.top_k, model.intermediate, DEFAULT_TOKENS)
    rows = []
    with closing(Cluster(scrubbed_environment())) as cluster:
        for name in BUILT_IN:
            try:
                probe = Probe(cluster, parse(name), {}, "cpu", DEFAULT_TIMEOUT)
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
            able = [device for device, reason in reasons.items() if not reason]
            state = f"runs here on {' and '.join(able)}" if able else f"cannot run here: {next(iter(reasons.values()))}"
            rows.append((name, declared.kind, state))
    return rows
