"""What `plan` prints."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from rich.console import Console

from epgate.harness.inputs.expert_form import recorded
from epgate.harness.inputs.model_form import ModelForm
from epgate.harness.inputs.recipe import recipe_of
from epgate.harness.run.memory import Memory, gib
from epgate.harness.run.plan import SettingPlan
from epgate.harness.views.text import count, one_line, say, say_table
from epgate.subjects.protocols import SIZES


def as_json(plans: Sequence[SettingPlan], form: ModelForm) -> dict[str, Any]:
    """The top-level geometry is the model's. Each entry of `jobs` has the geometry that would run."""
    request, geometry = plans[-1].subject.request, plans[-1].whole_geometry.sizes
    del geometry["max_tokens"]
    return {
        "geometry": geometry,
        "model_form": asdict(form),
        "max_tokens": max(_tokens(plans)),
        "device": request.device,
        "seed": request.seed,
        "jobs": [
            {
                "subject": plan.subject.spec.name,
                "kind": plan.subject.declared and plan.subject.declared.kind,
                "world": plan.world,
                "geometry": plan.geometry.sizes,
                "form": {name: value for name, value in asdict(plan.geometry).items() if name not in SIZES},
                "share": plan.share,
                "memory": plan.memory and asdict(plan.memory),
                "modes": [
                    {
                        "gate": mode.gate.name,
                        "routing": mode.routing,
                        "cases": len(mode.cases),
                        "notes": mode.notes,
                        "not_measured": mode.skip or mode.moot,
                    }
                    for mode in plan.modes
                ],
            }
            for plan in plans
        ],
    }


def show(plans: Sequence[SettingPlan], form: ModelForm, console: Console) -> None:
    request, model = plans[-1].subject.request, plans[-1].whole_geometry
    sizes = ", ".join(f"{name} {getattr(model, name)}" for name in ("hidden", "experts", "top_k", "intermediate"))
    tokens = " and ".join(map(str, _tokens(plans)))
    say(console, f"{sizes}; up to {tokens} tokens a rank, on {request.device}")
    if request.model is not None:
        say(console, one_line(f"experts: {recorded(form)}, in {form.format}; router: {recipe_of(form)}"))
    for plan in plans:
        say(console, one_line(f"{plan.title}: {count(plan.case_count, 'case')}"), "bold")
        rows = [
            ("experts", plan.share_note),
            ("form", plan.form_note),
            ("memory", plan.memory and _memory(plan.memory)),
        ]
        for gate in dict.fromkeys(mode.gate.name for mode in plan.modes):
            modes = [mode for mode in plan.modes if mode.gate.name == gate]
            cases = [len(mode.cases) for mode in modes if mode.cases]
            detail = f"{count(sum(cases), 'case')} under {count(len(cases), 'routing')}"
            detail += f", which can only fail: {modes[0].moot}" if modes[0].moot else ""
            rows.append((gate, detail if cases else f"not measured: {modes[0].skip}"))
        rows += dict.fromkeys((mode.routing, mode.routing_note) for mode in plan.modes)
        rows.append(("load", plan.subject.crash))
        say_table(console, [(f"  {name}", text) for name, text in rows if text])


def _tokens(plans: Sequence[SettingPlan]) -> list[int]:
    request = plans[-1].subject.request
    return sorted({plan.geometry.max_tokens for plan in plans} if request.capture else set(request.tokens))


def _memory(memory: Memory) -> str:
    text = f"about {gib(memory.host)} on the host, where {gib(memory.host_free)} is free"
    if memory.device_per_rank:
        text += f"; {gib(memory.device_per_rank)} a rank on its GPU"
    if memory.device_free is not None:
        text += f", so {gib(memory.device)} on a GPU, where {gib(memory.device_free)} is free"
    return text
