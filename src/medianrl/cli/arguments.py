"""Flags made from the declared options. Values stay text: the options' own checks convert them."""

import argparse
from typing import Any, NoReturn, get_args, get_origin

from medianrl.core.errors import InputError, unknown_name
from medianrl.options.parsing import Checked


class Parser(argparse.ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        self.flags: list[str] = []
        super().__init__(allow_abbrev=False, **settings)

    def add_argument(self, *names: Any, **settings: Any) -> argparse.Action:
        action = super().add_argument(*names, **settings)
        self.flags += action.option_strings
        return action

    def add_options(self, model: type[Checked]) -> None:
        for name in model.model_fields:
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

    def read(self, words: list[str]) -> dict[str, Any]:
        """The arguments that were given, by name."""
        # Checked first, since argparse would take a misspelt flag's value for a positional argument.
        for word in words:
            if word.startswith("--") and word != "--" and (flag := word.partition("=")[0]) not in self.flags:
                raise InputError(unknown_name("option", flag, self.flags))
        return {name: value for name, value in vars(self.parse_args(words)).items() if value is not None}

    def error(self, message: str) -> NoReturn:
        raise InputError(message)
