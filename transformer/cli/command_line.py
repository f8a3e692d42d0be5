"""Parses one command's absl flags, and writes its help."""

import inspect
import textwrap
from types import SimpleNamespace
from typing import Any

from absl import flags

from transformer.errors import UserError, suggest

_OVERRIDE = "--config."

is_the_whole_process = False  # Then no other Python code has had the chance to change the library.


class Flags:
    """A command's own flags, apart from the hundreds that libraries add to absl's global set."""

    def __init__(self) -> None:
        self.values = flags.FlagValues()
        self.required: list[str] = []
        self.operands = ""  # How the usage line shows the arguments without a flag, if the command takes any.

    def text(self, name: str, description: str, default: str | None = None, required: bool = False) -> None:
        flags.DEFINE_string(name, default, description, flag_values=self.values)
        self.required += [name] * required

    def texts(self, name: str, description: str, required: bool = True) -> None:
        """A flag that may be repeated."""
        flags.DEFINE_multi_string(name, None, description, flag_values=self.values)
        self.required += [name] * required

    def number(self, name: str, description: str, default: int | None = None) -> None:
        flags.DEFINE_integer(name, default, description, flag_values=self.values)

    def switch(self, name: str, description: str) -> None:
        flags.DEFINE_boolean(name, False, description, flag_values=self.values)

    def switch_or_number(self, name: str, description: str) -> None:
        """Its value is text: "true" if it stands alone."""
        flag: Any = flags.Flag(
            flags.ArgumentParser(), flags.ArgumentSerializer(), name, None, description, boolean=True
        )
        flags.DEFINE_flag(flag, self.values)

    def parse(self, command: str, arguments: list[str]) -> SimpleNamespace:
        """The flags' values, the `operands`, and `overrides` from --config.KEY=VALUE, which may stand anywhere."""
        overrides: dict[str, Any] = {}
        others, remaining = [command], iter(arguments)
        for argument in remaining:
            if argument.startswith(_OVERRIDE) and "config" in self.values:
                key, equals, value = argument.removeprefix(_OVERRIDE).partition("=")
                overrides[key] = value if equals else next(remaining, "--")
                if not equals and overrides[key].startswith("--"):
                    raise UserError(f"{argument} has no value. Write it as {argument}=VALUE.")
            else:
                others.append(argument)
        try:
            _, *stray = self.values(others)
        except flags.UnrecognizedFlagError as error:
            known = [f"--{name}" for name in self.values]
            raise UserError(
                f"{command} has no flag --{error.flagname}. {suggest(f'--{error.flagname}', known)}"
            ) from None
        except flags.Error as error:
            raise UserError(f"{error}. See `transformer {command} --help`.") from None
        if stray and not self.operands:
            raise UserError(
                f"Unexpected argument {stray[0]!r}. Values go after a flag; see `transformer {command} --help`."
            )
        for name in self.required:
            if not self.values[name].value:
                raise UserError(f"{command} needs --{name}. {self.values[name].help}")
        return SimpleNamespace(**self.values.flag_values_dict(), overrides=overrides, operands=stray)

    def help_text(self, command: str, description: str) -> str:
        lines = [
            " ".join(f"Usage: transformer {command} {self.operands} [flags]".split()),
            "",
            inspect.cleandoc(description),
            "",
            "Flags:",
        ]
        for name in self.values:
            flag = self.values[name]
            note = " Required." if name in self.required else f" Default: {flag.default}." if flag.default else ""
            words = flag.help.partition(";\n")[0] + note  # absl adds its own remark to a repeatable flag.
            lines.append(textwrap.fill(words, 100, initial_indent=f"  --{name:<21}", subsequent_indent=" " * 25))
        return "\n".join(lines)
