"""`transformer COMMAND`."""

import contextlib
import gc
import importlib
import logging
import os
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

from transformer import signals
from transformer.cli import command_line
from transformer.cli.command_line import Flags
from transformer.errors import RunError, Stopped, UserError, exit_status, suggest

COMMANDS = (
    "train",
    "prepare",
    "translate",
    "generate",
    "score",
    "evaluate",
    "bleu",
    "corpus",
    "attention",
    "plan",
    "check",
    "sweep",
    "status",
    "compare",
    "reproduce",
    "launch",
    "import",
    "export",
)


def main() -> NoReturn:
    gc.set_threshold(100_000)  # Importing and tracing make a million objects, and few of them are garbage.
    signals.exit_on_sigterm(at_once=False)
    for library in ("absl", "asyncio", "gcsfs"):  # Orbax and gcsfs log a traceback for an error that they raise too.
        logging.getLogger(library).setLevel(logging.CRITICAL)
    sys.unraisablehook = _unless_a_late_write
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(encoding="utf-8", errors="backslashreplace")  # type: ignore[union-attr]
    command_line.is_the_whole_process = True
    status = run(sys.argv[1:])
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:  # Python would try again at exit, complain, and change the status.
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    gc.freeze()  # Spares a last look at all those objects.
    sys.exit(status)


def run(arguments: Sequence[str]) -> int:
    """Runs a command and returns its exit status."""
    try:
        _dispatch(list(arguments))
        sys.stdout.flush()
    except BrokenPipeError:  # The reader has all it wants.
        pass
    except (UserError, RunError, OSError, KeyboardInterrupt) as failure:
        if str(failure):
            with contextlib.suppress(OSError):
                print(failure if isinstance(failure, Stopped) else f"Error: {failure}", file=sys.stderr)
        return exit_status(failure)
    return 0


def _unless_a_late_write(unraisable: Any) -> None:
    """When one write of a checkpoint fails, as on a full disk, TensorStore prints this for each of the others."""
    if str(unraisable.exc_value) != "Event loop is closed":
        sys.__unraisablehook__(unraisable)


def _dispatch(arguments: list[str]) -> None:
    if not arguments or arguments[0] in ("help", "-h", "--help"):
        if len(arguments) < 2:
            return print(_overview())
        arguments = [arguments[1], "--help"]
    name, *rest = arguments
    if name not in COMMANDS:
        raise UserError(f"Unknown command {name!r}. {suggest(name, COMMANDS)}")
    command, flags = _command(name), Flags()
    command.define_flags(flags)
    if {"-h", "--help", "-help", "--helpfull"} & set(rest):
        return print(flags.help_text(name, command.__doc__))
    from transformer.cli.overwriting import require_nothing_lost
    from transformer.plugins import explaining_mistakes
    from transformer.storage import explaining_denial

    with explaining_denial(), explaining_mistakes():
        require_nothing_lost(parsed := flags.parse(name, rest))
        return command.run(parsed)


def _command(name: str) -> Any:
    return importlib.import_module(f"transformer.cli.{name}")


def _overview() -> str:
    lines = [f"  {name:<11}{_command(name).__doc__.splitlines()[0]}" for name in COMMANDS]
    return "\n".join(
        ["Usage: transformer COMMAND [flags]", "", *lines, "", "For its flags: transformer COMMAND --help"]
    )
