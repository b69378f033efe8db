"""`epgate plan`"""

import json
from contextlib import closing
from typing import Any

from rich.console import Console

from epgate.harness.commands.options import AsJson, JUnit, request_options
from epgate.harness.inputs.models import DEFAULT_MODEL
from epgate.harness.inputs.project import make_request
from epgate.harness.ranks import launched


@request_options()
def plan(junit: JUnit = None, as_json: AsJson = False, **given: Any) -> None:
    """Show what `run` would do with the same options. No rank starts, and nothing is written."""
    from epgate.harness.ranks.cluster import Cluster
    from epgate.harness.run.planner import Planner
    from epgate.harness.run.signing import scrubbed_environment
    from epgate.harness.views import plans as view

    if launched.rank():
        return
    planner = Planner(make_request(**given))
    with closing(Cluster(scrubbed_environment())) as cluster:
        plans = planner.plans(cluster)
    form = (planner.model or DEFAULT_MODEL).form
    if as_json:
        print(json.dumps(view.as_json(plans, form), indent=2))
    else:
        view.show(plans, form, Console(highlight=False))
