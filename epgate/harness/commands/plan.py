"""`epgate plan`"""

import json
from contextlib import closing
from typing import Any

from rich.console import Console

from epgate.harness.admission.policy_file import check_root
from epgate.harness.commands.options import AsJson, JUnit, Policy, Root, request_options
from epgate.harness.inputs.models import DEFAULT_MODEL
from epgate.harness.inputs.project import make_request
from epgate.harness.ranks import launched


@request_options()
def plan(junit: JUnit = None, as_json: AsJson = False, policy: Policy = None, root: Root = None, **given: Any) -> None:
    """Show what `run` would do with the same options. No rank starts, and nothing is written."""
    from epgate.harness.admission.policy_run import NOTHING_TO_MEASURE, PolicyRun, request_beside_policy
    from epgate.harness.ranks.cluster import Cluster
    from epgate.harness.run.planner import Planner
    from epgate.harness.run.signing import scrubbed_environment
    from epgate.harness.views import plans as view

    if launched.rank():
        return
    check_root(root, policy)
    console = Console(highlight=False)
    if policy:
        planners = list(PolicyRun(policy, request_beside_policy(given), console, root).planners())
    else:
        planners = [(Planner(make_request(**given)), list)]
    with closing(Cluster(scrubbed_environment())) as cluster:
        runs = [
            (plans, (planner.model or DEFAULT_MODEL).form)
            for planner, narrow in planners
            if (plans := narrow(planner.plans(cluster))) or not policy
        ]
    if as_json:
        shown = [view.as_json(*run) for run in runs]
        print(json.dumps({"runs": shown} if policy else shown[0], indent=2))
        return
    for run in runs:
        view.show(*run, console)
    if not runs:
        console.print(NOTHING_TO_MEASURE)
