"""`epgate identify`"""

import json
from contextlib import closing
from dataclasses import asdict
from typing import Annotated, Any

import typer
from rich.console import Console

from epgate.harness.commands.options import AsJson, request_options
from epgate.harness.identify.view import show
from epgate.harness.run.request import Request


@request_options("model", "device", "options", "timeout")
def identify(
    subjects: Annotated[list[str], typer.Argument(metavar="SUBJECT...", help="As given to `run --subject`.")],
    world: Annotated[int | None, typer.Option(metavar="N", help="Ranks, from 1 to 64.", show_default="8")] = None,
    format: Annotated[
        str | None, typer.Option(metavar="NAME", help="The expert weights' format.", show_default="bf16")
    ] = None,
    as_json: AsJson = False,
    **given: Any,
) -> None:
    """Find which program each subject really sums with, and which pairs agree bit for bit. It writes no receipt."""
    from epgate.harness.ranks.cluster import Cluster
    from epgate.harness.run.planner import Planner
    from epgate.harness.run.signing import scrubbed_environment

    planner = Planner(
        Request(subjects, [] if world is None else [world], formats=[] if format is None else [format], **given)
    )
    with closing(Cluster(scrubbed_environment())) as cluster:
        from epgate.harness.identify.survey import survey  # imports torch, while the host does too

        found = survey(planner, cluster)
    if as_json:
        typer.echo(json.dumps({**asdict(found), "geometry": found.geometry.sizes}, indent=2))
    else:
        show(found, Console(highlight=False))
    raise typer.Exit(found.exit_code)
