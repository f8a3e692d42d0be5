"""`transformer COMMAND`."""

import importlib
import os
import signal
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

from transformer.cli.command_line import Flags
from transformer.errors import Interrupted, RunError, UserError, suggest

COMMANDS = ("train", "prepare", "translate", "generate", "score", "evaluate", "bleu", "corpus", "plan", "export")


def main() -> NoReturn:
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(encoding="utf-8", errors="backslashreplace")  # type: ignore[union-attr]
    status = run(sys.argv[1:])
    if status in (1, 2) and "jax" in sys.modules and sys.modules["jax"].distributed.is_initialized():
        os._exit(status)  # A normal exit waits for the other processes, which may be waiting for this one.
    sys.exit(status)


def run(arguments: Sequence[str]) -> int:
    """Runs a command and returns its exit status."""
    try:
        _dispatch(list(arguments))
        sys.stdout.flush()
    except (UserError, RunError) as error:
        print(f"Error: {error}", file=sys.stderr)
        return 2 if isinstance(error, UserError) else 1
    except Interrupted as stop:
        print(stop, file=sys.stderr)
        return 128 + stop.signal_number
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        # The reader has all it wants. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return 0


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
    return command.run(flags.parse(name, rest))


def _command(name: str) -> Any:
    return importlib.import_module(f"transformer.cli.{name}")


def _overview() -> str:
    lines = [f"  {name:<11}{_command(name).__doc__.splitlines()[0]}" for name in COMMANDS]
    return "\n".join(
        ["Usage: transformer COMMAND [flags]", "", *lines, "", "For its flags: transformer COMMAND --help"]
    )
