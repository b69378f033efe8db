"""`epgate plan`"""

from __future__ import annotations

import json
from contextlib import closing
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import Console

from epgate.harness.commands import options as o
from epgate.harness.views.text import count, one_line, say

if TYPE_CHECKING:
    from epgate.harness.run.plan import Job


def plan(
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
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Show what `run` would do with the same options. No rank starts, and nothing is written."""
    given = {name: value for name, value in locals().items() if name not in ("junit", "options", "as_json")}
    from epgate.harness.ranks.cluster import Cluster
    from epgate.harness.run.plan import Planner
    from epgate.harness.run.signing import scrubbed_environment

    request = o.make_request(**given, options=o.parse_options(options))
    planner = Planner(request)
    with closing(Cluster(scrubbed_environment())) as cluster:
        jobs = planner.jobs(cluster)
    geometry = asdict(jobs[-1].geometry)
    most = geometry.pop("max_tokens")
    if as_json:
        summary = {"geometry": geometry, "max_tokens": most, "device": request.device, "seed": request.seed}
        print(json.dumps({**summary, "jobs": [_describe(job) for job in jobs]}, indent=2))
        return
    console = Console(highlight=False)
    sizes = ", ".join(f"{name} {size}" for name, size in geometry.items())
    say(console, f"{sizes}; up to {most} tokens a rank, on {request.device}")
    for job in jobs:
        say(console, one_line(f"{job.title}: {count(sum(len(step.cases) for step in job.steps), 'case')}"), "bold")
        for gate in dict.fromkeys(step.mode.gate.name for step in job.steps):
            steps = [step for step in job.steps if step.mode.gate.name == gate]
            cases = sum(len(step.cases) for step in steps)
            detail = f"{count(cases, 'case')} under {count(sum(bool(step.cases) for step in steps), 'routing')}"
            say(console, one_line(f"  {gate:<20}{detail if cases else f'not measured: {steps[0].skip}'}"))
        if job.subject.crash:
            say(console, one_line(f"  {job.subject.crash}"))


def _describe(job: Job) -> dict[str, Any]:
    return {
        "subject": job.subject.spec.name,
        "kind": job.subject.declared and job.subject.declared.kind,
        "world": job.world,
        "geometry": asdict(job.geometry),
        "modes": [
            {
                "gate": step.mode.gate.name,
                "routing": step.mode.routing,
                "cases": len(step.cases),
                "notes": step.notes,
                "not_measured": step.skip,
            }
            for step in job.steps
        ],
    }
