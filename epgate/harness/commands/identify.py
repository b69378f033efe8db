"""`epgate identify`"""

import json
from contextlib import closing
from dataclasses import asdict
from typing import Annotated

import typer
from rich.console import Console

from epgate.harness.commands import options as o
from epgate.harness.commands.inspect import AsJson
from epgate.harness.errors import UsageError
from epgate.harness.identify.view import show
from epgate.harness.ranks import launched
from epgate.harness.run.request import DEFAULT_TIMEOUT, Request


def identify(
    subjects: Annotated[list[str], typer.Argument(metavar="SUBJECT...", help="As given to `run --subject`.")],
    world: Annotated[int | None, typer.Option(metavar="N", help="Ranks, from 1 to 64.", show_default="8")] = None,
    model: o.Model = None,
    device: o.Device = None,
    options: o.Options = None,
    timeout: o.Timeout = None,
    as_json: AsJson = False,
) -> None:
    """Find which program each subject really sums with, and which pairs agree bit for bit. It writes no receipt."""
    from epgate.harness.ranks.cluster import Cluster
    from epgate.harness.run.plan import Planner
    from epgate.harness.run.signing import scrubbed_environment

    if launched.world():
        raise UsageError("identify starts its own ranks on one machine. Run it without torchrun, and give --world.")
    request = Request(
        subjects,
        worlds=[] if world is None else [world],
        model=model,
        device=device or "cpu",
        options=o.parse_options(options),
        timeout=DEFAULT_TIMEOUT if timeout is None else timeout,
    )
    planner = Planner(request)
    with closing(Cluster(scrubbed_environment())) as cluster:
        from epgate.harness.identify.survey import survey  # imports torch, while the host does too

        findings = survey(planner, cluster)
    if as_json:
        typer.echo(json.dumps(asdict(findings), indent=2))
    else:
        show(findings, Console(highlight=False))
    raise typer.Exit(findings.exit_code)
