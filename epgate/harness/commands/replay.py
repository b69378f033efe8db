"""`epgate replay`"""

from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from epgate.gates.core.catalogue import GATES
from epgate.harness.commands import options as o
from epgate.harness.errors import Exit, UsageError
from epgate.harness.run.request import DEFAULT_TIMEOUT, Request
from epgate.harness.views.text import COLOURS, WORDS, count, one_line, quoted, say


def replay(
    file: Annotated[Path, typer.Argument(help="A case that `run` saved.")],
    subject: Annotated[str | None, typer.Option(help="Try it on another subject.", show_default=False)] = None,
    device: o.Device = None,
    timeout: o.Timeout = None,
) -> None:
    """Run a saved case again. It loads the subject that the file names, and writes no receipt."""
    from epgate.harness.provenance.spec import parse
    from epgate.harness.ranks.cluster import Cluster
    from epgate.harness.run.crew import Crew
    from epgate.harness.run.outcome import Outcome
    from epgate.harness.run.probe import Probe
    from epgate.harness.run.saved_case import MODULE, read_case
    from epgate.harness.run.signing import scrubbed_environment

    header, tensors = read_case(file)
    request = Request(
        worlds=[header.world], device=device or header.device, timeout=DEFAULT_TIMEOUT if timeout is None else timeout
    )
    spec = parse(subject or header.subject)
    gate = next((gate for gate in GATES if gate.name == header.gate and header.kind in gate.kinds), None)
    if gate is None and not tensors:
        raise UsageError(f"{file} is a case of the gate {header.gate!r}, which a {header.kind} does not have.")
    module = MODULE if tensors or gate is None else f"epgate.gates.{gate.module}"
    console = Console(highlight=False)
    size = f"{count(len(tensors['ranks']), 'token')} on " if tensors else ""
    say(console, one_line(f'{spec.given}: {header.gate}, "{header.case.label}", {size}{count(header.world, "rank")}'))
    with closing(Cluster(scrubbed_environment())) as cluster:
        probe = Probe(cluster, spec, {} if subject else header.options, request.device, request.timeout)
        declared, geometry = probe.subject.declared, header.case.geometry
        if declared is None:
            outcome = Outcome("failed", probe.subject.crash)
        elif declared.kind != header.kind:
            raise UsageError(f"{file} is a case for a {header.kind}, and {spec.given} is a {declared.kind}.")
        elif reason := probe.obstacle(header.world, geometry, request.device) or declared.limits.excludes(
            geometry, header.world if header.on_ranks else None, request.device
        ):
            outcome = Outcome("not_measured", reason)
        else:
            crew = Crew(cluster, probe.subject, header.world, header.on_ranks, request.device, [module])
            outcome = crew.run(module, header.reading(file) if tensors else header.case, header.seed, request.timeout)
            if (problem := crew.finish(request.timeout)) and outcome.verdict != "failed":
                outcome = Outcome("failed", f"at teardown, {problem}")
    say(console, WORDS[outcome.verdict].upper(), COLOURS[outcome.verdict])
    if outcome.reason:
        say(console, quoted(outcome.reason, "  "))
    raise typer.Exit(Exit.INTERNAL if outcome.internal else Exit[outcome.verdict.upper()])
