"""The `epgate` command. Nothing here or in a command's module imports torch."""

import os
import sys
import traceback
from collections.abc import Callable, Sequence

import typer
from rich.console import Console

import epgate
from epgate.harness.collector import collect_seldom
from epgate.harness.commands import diff, identify, init, inspect, keygen, listing, plan, replay, run, selftest, verify
from epgate.harness.errors import CannotMeasure, Exit, UsageError
from epgate.harness.ranks import launched
from epgate.harness.views.text import one_line, say

COMMANDS: dict[str, Callable[..., None]] = {
    "init": init.init,
    "run": run.run,
    "plan": plan.plan,
    "list": listing.listing,
    "keygen": keygen.keygen,
    "inspect": inspect.inspect,
    "verify": verify.verify,
    "diff": diff.diff,
    "replay": replay.replay,
    "identify": identify.identify,
    "selftest": selftest.selftest,
}

app = typer.Typer(
    help="May this Mixture-of-Experts kernel or transport run in this mode? With no command, epgate means `run`.",
    epilog="Exit codes: 0 passed or admitted, 1 failed, 2 bad usage, 3 not measured or stale, 4 a fault in epgate.",
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for name, command in COMMANDS.items():
    app.command(name)(command)


def main(arguments: Sequence[str] | None = None) -> None:
    if arguments is None:
        collect_seldom()
    words = list(sys.argv[1:] if arguments is None else arguments)
    if words == ["--version"]:
        print(f"epgate {epgate.__version__}")
        return
    if not words or (words[0].startswith("-") and words[0] not in ("-h", "--help")):
        words.insert(0, "run")
    errors = Console(stderr=True, highlight=False)
    try:
        if launched.world() and words[0] in ("identify", "replay", "selftest"):
            raise UsageError(f"{words[0]} starts its own ranks on one machine. Run it without torchrun.")
        app(words, prog_name="epgate")
    except UsageError as error:
        say(errors, f"Error: {error}", "bold red")
        sys.exit(Exit.USAGE)
    except CannotMeasure as error:
        say(errors, one_line(f"Not measured, because {error}."))
        sys.exit(Exit.NOT_MEASURED)
    except BrokenPipeError:
        os._exit(Exit.NOT_MEASURED)
    except Exception:
        say(errors, f"{traceback.format_exc()}This is a fault in epgate itself.")
        sys.exit(Exit.INTERNAL)
