"""Parsing values as people write them, and `Checked`, the base class that validates them."""

import ast
import re
import reprlib
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self, get_args, get_origin

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError

from medianrl.core.errors import InputError, refuse_unknown, unknown_name

_MEANINGS = {"true": True, "false": False, "none": None, "null": None, "inf": float("inf")}
_UNPARSABLE = (SyntaxError, ValueError, TypeError, RecursionError, MemoryError)


class _Words(ast.NodeTransformer):
    """Reads a bare name as a string, unless it is one of `_MEANINGS`."""

    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.Constant(_MEANINGS.get(node.id.lower(), node.id))


def plain_value(text: str) -> Any:
    """Parse a Python, JSON or TOML literal. Any other text is returned as a string."""
    try:
        return ast.literal_eval(_Words().visit(ast.parse(text.strip(), mode="eval").body))
    except _UNPARSABLE:
        return text.strip()


def call_keywords(text: str) -> dict[str, Any] | None:
    """Parse `(key=value, ...)` with literal values. Returns None for any other text."""
    try:
        call = ast.parse("f" + text, mode="eval").body
        if isinstance(call, ast.Call) and isinstance(call.func, ast.Name) and not call.args:
            return {str(each.arg): ast.literal_eval(_Words().visit(each.value)) for each in call.keywords}
    except _UNPARSABLE:
        pass
    return None


def as_keywords(given: Any) -> Any:
    """Accept "a=1, b=x", ["a=1", "b=x"] and '{"a": 1}' as well as a dict."""
    if isinstance(given, list) and all(isinstance(item, str) for item in given):
        return {key: value for item in given for key, value in as_keywords(item).items()}
    if not isinstance(given, str):
        return given
    if isinstance(value := plain_value(given), dict):
        return value
    if (keywords := call_keywords(f"({given})")) is not None:
        return keywords
    pairs = [pair.partition("=") for pair in re.split(r",(?=\s*\w+\s*=)", given)]
    if not all(key.strip().isidentifier() and equals for key, equals, _ in pairs):
        raise ValueError("must be written as key=value")
    return {key.strip(): plain_value(text) for key, _, text in pairs}


def as_keyword_list(given: Any) -> Any:
    """Accept a list of tables, or the whole list as one piece of text."""
    given = as_list(given)
    if isinstance(given, list) and len(given) == 1 and isinstance(given[0], str):
        return value if isinstance(value := plain_value(given[0]), list | tuple) else given
    return given


def as_numbers(given: Any) -> Any:
    """Accept 16, "16,16" and ["16", "16"] as well as (16, 16)."""
    if isinstance(given, list) and all(isinstance(item, str) for item in given):
        given = " ".join(given)
    if isinstance(given, str):
        return given.strip("[]()").replace(",", " ").split()
    return [given] if isinstance(given, int) else given


def as_list(given: Any) -> Any:
    return [given] if isinstance(given, str) or callable(given) else given


def as_path(given: Any) -> Any:
    if given == "":
        raise ValueError("must not be empty")
    return given


def _refuse_bool(given: Any) -> Any:
    if isinstance(given, bool):
        raise ValueError("must be a number")
    return given


Whole = Annotated[int, BeforeValidator(_refuse_bool)]
Real = Annotated[float, BeforeValidator(_refuse_bool)]


def explain(error: Mapping[str, Any], cause: str | None = None) -> str:
    """One of pydantic's errors in a few words, with the value at fault. `cause` replaces pydantic's wording."""
    cause = cause or error["msg"].removeprefix("Value error, ").replace("Input should", "must")
    return f"{cause} (got {reprlib.repr(error['input'])})"


class Checked(BaseModel):
    """An immutable pydantic model whose `check` turns a mistake into a one-line InputError."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    @classmethod
    def check(cls, given: Mapping[str, Any], kind: str = "option") -> Self:
        """Build from `given`, where None stands for the default."""
        refuse_unknown(kind, given, cls.model_fields)
        try:
            return cls.model_validate({key: value for key, value in given.items() if value is not None})
        except ValidationError as failure:
            error = failure.errors()[0]
            name = str(error["loc"][0])
            if isinstance(own := error.get("ctx", {}).get("error"), InputError):
                raise InputError(f"{name}: {own}") from None
            if choices := cls.choices(name):
                raise InputError(f"{name}: {unknown_name('name', error['input'], choices)}") from None
            raise InputError(f"{name}: {explain(error)}") from None

    @classmethod
    def choices(cls, name: str) -> tuple[str, ...]:
        annotation = cls.model_fields[name].annotation
        return get_args(annotation) if get_origin(annotation) is Literal else ()
