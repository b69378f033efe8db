"""`epgate init`."""

import ast
import hashlib
import json
import os
from importlib import resources
from pathlib import Path
from typing import Annotated, get_args

import typer
from rich.console import Console

from epgate.harness.errors import Exit, UsageError
from epgate.harness.inputs.expert_form import recorded
from epgate.harness.inputs.files import reading
from epgate.harness.inputs.models import DEFAULT_MODEL, read_model
from epgate.harness.run.request import DEFAULT_TOKENS, Request, command_line
from epgate.harness.run.shares import indivisible
from epgate.harness.run.signing import KEY_VARIABLE, LOCAL_KEY, create, open_signer
from epgate.harness.views.text import one_line, say, say_table
from epgate.receipts import keys
from epgate.receipts.policy import unknown
from epgate.receipts.schema import COMPUTES_EXPERTS, Form
from epgate.subjects.declaration import ROUTERS, Declaration, Kind

KINDS = get_args(Kind)
TOY_MODEL = Path("toy-model.json")
_TOY_CONFIG = {
    "model_type": "qwen3_moe",
    "hidden_size": DEFAULT_MODEL.hidden,
    "num_experts": DEFAULT_MODEL.experts,
    "num_experts_per_tok": DEFAULT_MODEL.top_k,
    "moe_intermediate_size": DEFAULT_MODEL.intermediate,
    "norm_topk_prob": True,
}


def init(
    kind: Annotated[str, typer.Argument(help=f"The kind of subject: {', '.join(KINDS)}.")] = "transport",
    model: Annotated[
        str | None, typer.Option(metavar="PRESET|config.json", help="The model to pin.", show_default="a toy one")
    ] = None,
    tokens: Annotated[int, typer.Option(metavar="N", help="The most tokens on a rank.")] = DEFAULT_TOKENS,
    world: Annotated[int, typer.Option(metavar="N", help="The number of ranks.")] = 2,
    device: Annotated[str, typer.Option(metavar="cpu|cuda", help="Where the subject must pass.")] = "cpu",
    policy: Annotated[Path, typer.Option(metavar="FILE", help="Where to write the policy.")] = Path("policy.toml"),
) -> None:
    """Write a subject to start from, a policy and a key in this folder. Nothing is overwritten."""
    if kind not in KINDS:
        raise UsageError(f"{unknown('kind', kind, KINDS)}.")
    Request(worlds=[world], tokens=[tokens], device=device)  # refuses what `run` would
    if policy.suffix != ".toml":
        raise UsageError(one_line(f"--policy {policy} must end in .toml."))
    pinned = read_model(model) if model is not None else DEFAULT_MODEL
    if kind not in ROUTERS and (reason := indivisible(pinned.experts, world)):
        raise UsageError(reason)
    source = resources.files("epgate.harness.templates").joinpath(f"{kind}.py").read_text("utf-8")
    entry, declared = declared_in(source)
    subject = Path(f"my_{kind}.py")
    files = {subject: (source, f"a {kind} that passes as it is; put yours in its place")}
    if model is None:
        files[TOY_MODEL] = json.dumps(_TOY_CONFIG, indent=2) + "\n", "small sizes, for a quick start"
    _refuse_taken({policy: None} | {path: text for path, (text, _) in files.items()})

    signing = open_signer(None)
    public = keys.public_pem(signing.signer.public_key)
    # Named after the key, so that each member of a team can add their own.
    trusted = Path("keys", f"{hashlib.sha256(public).hexdigest()[:8]}.pub")
    private = f"{LOCAL_KEY}, which git ignores" if signing.notice else f"the key in {KEY_VARIABLE}"
    files[trusted] = public.decode(), f"the public half of {private}"
    _refuse_taken({trusted: public.decode()})

    def named(path: Path | str) -> str:
        return Path(os.path.relpath(path, policy.parent.resolve())).as_posix()

    rule = {
        "subject": f"{named(subject)}:{entry}",
        "model": named(model or TOY_MODEL) if model is None or os.path.exists(model) else model,
        "tokens": tokens,
        "world": None if kind in (*ROUTERS, "combine", "wgrad") else [world],
        "device": device,
    }
    files[policy] = _policy(named(trusted), rule, declared), "what it must pass, and whose signature counts"
    rows = []
    for path, (text, what) in files.items():
        with reading(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            rows.append(["Wrote" if create(path, text.encode(), 0o644) else "Kept", str(path), what])

    console = Console(highlight=False)
    say_table(console, rows)
    say(console, "\nCommit these. To measure the subject and have it admitted:")
    say(console, one_line(f"  {command_line(['run', '--policy', str(policy)])}"), "bold")
    if model is None:
        say(console, "\n" + one_line(f"That admits it only for a toy. Then set `model` and `tokens` in {policy}."))
    elif kind in COMPUTES_EXPERTS and (form := recorded(pinned.form)) != Form():
        words = f"{subject} computes plain SwiGLU. It is admitted only once it declares and computes {form}."
        say(console, "\n" + one_line(words), "yellow")
    raise typer.Exit(Exit.PASSED)


def declared_in(source: str) -> tuple[str, Declaration]:
    """A template's class and its declaration, read without importing torch."""
    found = [node for node in ast.parse(source).body if isinstance(node, ast.ClassDef)][-1]
    attributes = (node for node in found.body if isinstance(node, ast.Assign))
    return found.name, Declaration(**{ast.unparse(one.targets[0]): ast.literal_eval(one.value) for one in attributes})


def _refuse_taken(wanted: dict[Path, str | None]) -> None:
    """A file that already holds just what would be written is no obstacle."""
    taken = []
    for path, text in wanted.items():
        with reading(path):
            if os.path.lexists(path) and not (text and path.is_file() and path.read_bytes() == text.encode()):
                taken.append(str(path))
    if taken:
        raise UsageError(
            one_line(f"init overwrites nothing, and found {' and '.join(taken)}. ")
            + "Move that away, or for a second policy give --policy FILE."
        )


def _policy(trusted: str, rule: dict[str, object], declared: Declaration) -> str:
    def lines(table: dict[str, object]) -> list[str]:
        return [f"{key} = {json.dumps(value, ensure_ascii=False)}" for key, value in table.items() if value]

    limits = [name for name, value in declared.limits if value is False]
    promises: dict[str, object] = {"kind": declared.kind, "reduction": declared.reduction}
    return "\n".join(
        [
            "# Whose receipts count. For CI, make a key with `epgate keygen` and list it too.",
            *lines({"trust": [trusted]}),
            "",
            "# Every gate must pass in this setting. `model` is a config.json, or a preset from `epgate list`.",
            "[[require]]",
            *lines(rule),
            "# Pinned, so that a change cannot pass by promising less.",
            *lines(promises | {"accept_limits": limits}),
            "",
        ]
    )
