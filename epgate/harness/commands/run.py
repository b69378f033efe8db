"""`epgate run`"""

from typing import Any

import typer
from rich.console import Console

from epgate.harness.admission.policy_file import check_root
from epgate.harness.commands.options import JUnit, Policy, Root, request_options
from epgate.harness.inputs.project import make_request
from epgate.harness.ranks import launched


@request_options()
def run(junit: JUnit = None, policy: Policy = None, root: Root = None, **given: Any) -> None:
    """Measure subjects on real ranks, and write signed receipts."""
    if launched.rank():
        from epgate.harness.ranks.cluster import lend_host
        from epgate.harness.run.signing import scrubbed_environment

        raise typer.Exit(lend_host(scrubbed_environment()))
    from epgate.harness.admission.policy_run import PolicyRun, request_beside_policy
    from epgate.harness.run.runner import run_request

    check_root(root, policy)
    console = Console(highlight=False)
    if policy:
        raise typer.Exit(PolicyRun(policy, request_beside_policy(given), console, root).run(junit).exit_code)
    raise typer.Exit(run_request(make_request(**given), console, junit, resume=True).exit_code)
