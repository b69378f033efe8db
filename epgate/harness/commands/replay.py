"""`epgate replay`"""

from contextlib import closing
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console

from epgate.gates.core.catalogue import GATES
from epgate.harness.commands.options import request_options
from epgate.harness.errors import Exit, UsageError
from epgate.harness.run.request import Request
from epgate.harness.views.text import COLOURS, WORDS, count, one_line, quoted, say


@request_options("device", "timeout")
def replay(
    file: Annotated[Path, typer.Argument(help="A case that `run` saved.")],
    subject: Annotated[str | None, typer.Option(help="Try it on another subject.", show_default=False)] = None,
    **given: Any,
) -> None:
    """Run a saved case again. It loads the subject that the file names, and writes no receipt."""
    from epgate.harness.provenance.spec import parse
    from epgate.harness.ranks.cluster import Cluster
    from epgate.harness.run.case_result import CaseResult
    from epgate.harness.run.case_runner import CaseRunner
    from epgate.harness.run.probe import Probe
    from epgate.harness.run.saved_case import MODULE, read_case
    from epgate.harness.run.signing import scrubbed_environment

    header, tensors = read_case(file)
    given.setdefault("device", header.device)
    request = Request(worlds=[header.world], options={} if subject else header.options, **given)
    spec = parse(subject or header.subject)
    gate = next((gate for gate in GATES if gate.name == header.gate and header.kind in gate.kinds), None)
    if gate is None and not tensors:
        raise UsageError(f"{file} is a case of the gate {header.gate!r}, which a {header.kind} does not have.")
    module = MODULE if tensors or gate is None else f"epgate.gates.{gate.module}"
    console = Console(highlight=False)
    size = f"{count(len(tensors['ranks']), 'token')} on " if tensors else ""
    say(console, one_line(f'{spec.given}: {header.gate}, "{header.case.label}", {size}{count(header.world, "rank")}'))
    with closing(Cluster(scrubbed_environment())) as cluster:
        # A drop-in module is built for the saved geometry, as it is for a preset.
        probe = Probe(cluster, spec, request, {} if header.kind == "block" else None)
        declared, geometry = probe.subject.declared, header.case.geometry
        if declared is None:
            result = CaseResult("failed", probe.subject.crash)
        elif declared.kind != header.kind:
            raise UsageError(f"{file} is a case for a {header.kind}, and {spec.given} is a {declared.kind}.")
        elif reason := probe.obstacle(header.world, geometry) or declared.limits.excludes(
            geometry, header.world if header.on_ranks else None, request.device
        ):
            result = CaseResult("not_measured", reason)
        else:
            runner = CaseRunner(cluster, probe.subject, header.world, header.on_ranks, [module])
            cases = header.cases(gate, declared, request.device) if gate and not tensors else [header.reading(file)]
            result = CaseResult("not_measured", "none of its cases lies within the declared limits")
            for case in cases:
                if (result := runner.run(module, case, header.seed)).verdict != "passed":
                    break
            if (problem := runner.finish()) and result.verdict != "failed":
                result = CaseResult("failed", f"at teardown, {problem}")
    say(console, WORDS[result.verdict].upper(), COLOURS[result.verdict])
    if result.reason:
        say(console, quoted(result.reason, "  "))
    raise typer.Exit(Exit.INTERNAL if result.internal else Exit[result.verdict.upper()])
