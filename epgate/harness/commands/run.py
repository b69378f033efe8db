"""`epgate run`"""

import typer
from rich.console import Console

from epgate.harness.commands import options as o
from epgate.harness.ranks import launched


def run(
    subjects: o.Subjects = None,
    worlds: o.Worlds = None,
    gates: o.Gates = None,
    model: o.Model = None,
    routings: o.Routings = None,
    device: o.Device = None,
    out: o.Out = None,
    key: o.Key = None,
    timeout: o.Timeout = None,
    seed: o.Seed = None,
    tokens: o.Tokens = None,
    options: o.Options = None,
    soak: o.Soak = None,
    shrink: o.Shrink = None,
    junit: o.JUnit = None,
) -> None:
    """Measure subjects on real ranks, and write signed receipts."""
    given = {name: value for name, value in locals().items() if name not in ("junit", "options")}
    if launched.rank():
        from epgate.harness.ranks.cluster import follow
        from epgate.harness.run.signing import scrubbed_environment

        raise typer.Exit(follow(scrubbed_environment()))
    from epgate.harness.run.runner import run_request

    request = o.make_request(**given, options=o.parse_options(options))
    raise typer.Exit(run_request(request, Console(highlight=False), junit).exit_code)
