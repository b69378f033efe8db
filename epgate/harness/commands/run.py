"""`epgate run`"""

from typing import Any

import typer
from rich.console import Console

from epgate.harness.commands.options import JUnit, request_options
from epgate.harness.inputs.project import make_request
from epgate.harness.ranks import launched


@request_options()
def run(junit: JUnit = None, **given: Any) -> None:
    """Measure subjects on real ranks, and write signed receipts."""
    if launched.rank():
        from epgate.harness.ranks.cluster import lend_host
        from epgate.harness.run.signing import scrubbed_environment

        raise typer.Exit(lend_host(scrubbed_environment()))
    from epgate.harness.run.runner import run_request

    raise typer.Exit(run_request(make_request(**given), Console(highlight=False), junit).exit_code)
