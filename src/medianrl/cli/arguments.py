"""A command's flags, made from the declared options. Values stay text: the options' own checks convert them."""

import argparse
import json
import math
import sys
from collections.abc import Container, Iterable
from typing import Any, NoReturn, get_args, get_origin

from medianrl.core.errors import InputError, unknown_name
from medianrl.options.parsing import Checked

Result = tuple[dict[str, Any], str]
"""What a command found: as data for `--json`, and as text."""


class Parser(argparse.ArgumentParser):
    """The parser of one command. The command adds its arguments, and then calls `read`."""

    def __init__(self, words: list[str], **settings: Any) -> None:
        self._words, self._stdout, self.as_json = words, sys.stdout, False
        self.flags: list[str] = []
        self.exit_status = 0
        super().__init__(allow_abbrev=False, **settings)

    def add_argument(self, *names: Any, **settings: Any) -> argparse.Action:
        action = super().add_argument(*names, **settings)
        self.flags += action.option_strings
        return action

    def add_options(self, model: type[Checked], only: Iterable[str] = (), without: Container[str] = ()) -> None:
        for name in only or model.model_fields:
            if name not in without:
                self.add_option(model, name)

    def add_option(self, model: type[Checked], name: str, description: str | None = None) -> None:
        field, choices = model.model_fields[name], model.choices(name)
        kinds = {get_origin(kind) or kind for kind in (field.annotation, *get_args(field.annotation))}
        settings: dict[str, Any] = {"metavar": "{" + ",".join(choices) + "}" if choices else None}
        default = field.default
        if kinds & {tuple, dict}:
            settings, default = {"nargs": "*", "action": "extend"}, " ".join(map(str, default or ())) or None
        elif bool in kinds:
            settings, default = {"action": argparse.BooleanOptionalAction}, {True: "on", False: "off"}.get(default)
        shown = field.description if default is None else f"{field.description} (default: {default})"
        self.add_argument("--" + name.replace("_", "-"), help=description or shown, **settings)

    def add_trust(self) -> None:
        self.add_argument("--trust", action="store_true", help="let the run folder's options name any code or address")

    def read(self) -> dict[str, Any]:
        """The arguments that were given, by name."""
        self.add_argument("--json", action="store_true", help="print the result as JSON")
        # Checked first, since argparse would take a misspelt flag's value for a positional argument.
        for word in self._words:
            if word.startswith("--") and word != "--" and (flag := word.partition("=")[0]) not in self.flags:
                raise InputError(unknown_name("option", flag, self.flags))
        arguments = vars(self.parse_args(self._words))
        self.as_json = arguments.pop("json")
        return {name: value for name, value in arguments.items() if value is not None}

    def show(self, data: dict[str, Any], text: str, clearing: bool = False) -> None:
        """Print a result. With `clearing`, it replaces what a terminal shows."""
        clear = "\x1b[H\x1b[2J" * (clearing and self._stdout.isatty())
        print(json.dumps(_without_nan(data)) if self.as_json else clear + text, file=self._stdout, flush=True)

    def print_help(self, file: Any = None) -> None:
        super().print_help(file or self._stdout)  # while a command runs, sys.stdout is standard error

    def error(self, message: str) -> NoReturn:
        raise InputError(message)


def _without_nan(data: Any) -> Any:
    if isinstance(data, dict):
        return {key: _without_nan(value) for key, value in data.items()}
    if isinstance(data, list | tuple):
        return list(map(_without_nan, data))
    return None if isinstance(data, float) and not math.isfinite(data) else data
