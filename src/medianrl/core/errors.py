"""The errors that users see, and helpers that word them in one line."""

from collections.abc import Collection, Iterable
from difflib import get_close_matches
from importlib import import_module
from typing import Any

LONGEST_TEXT = 400


class InputError(ValueError):
    """Something that the user gave cannot be used. The message is one line and names the cause."""


class NotApplicable(InputError):
    """The options are each valid, but the method cannot run on a federation of this size or with so many liars."""


class AgentFailure(RuntimeError):
    """The environment failed, in a way that leaves nothing to go on with."""


class NoQuorum(AgentFailure):
    """Too few of a fleet's agents reported, for too long."""


def unknown_name(kind: str, name: object, valid: Iterable[str]) -> str:
    """Say that `name` is no valid `kind`, and point to the nearest one or list them all."""
    by_lower_case = {choice.lower(): choice for choice in valid}
    word = str(name).lower()[:100]
    # "median" is nearer to "mean" letter by letter, but means a median.
    nearest = [choice for choice in by_lower_case if word in choice.split("-")]
    nearest = nearest or get_close_matches(word, by_lower_case, n=1, cutoff=0.5)
    shown = [*by_lower_case.values()][:25] + ["..."] * (len(by_lower_case) > 25)
    hint = f"did you mean {by_lower_case[nearest[0]]!r}?" if nearest else f"choose from {', '.join(shown)}"
    if not by_lower_case:
        hint = "there are none"
    return f"unknown {kind} {name!r}; {hint}"


def refuse_unknown(kind: str, given: Iterable[str], valid: Collection[str]) -> None:
    for name in given:
        if name not in valid:
            raise InputError(unknown_name(kind, name, valid))


def require(module: str, extra: str, package: str | None = None) -> Any:
    """Import an optional dependency, or say how to install it."""
    try:
        return import_module(module)
    except ImportError:
        raise InputError(f"this needs medianrl's extra {extra!r}: pip install '{package or module}'") from None


def require_grpc() -> None:
    require("grpc", "grpc", "grpcio")
    require("cryptography", "grpc")


def cause(error: BaseException) -> str:
    """An exception in one line."""
    return printable(" ".join(f"{type(error).__name__}: {error}".split())[:300].removesuffix(":"))


def printable(text: str | bytes) -> str:
    """Untrusted text as one short line, safe for a terminal and a log."""
    line = text[:LONGEST_TEXT].decode(errors="replace") if isinstance(text, bytes) else text[:LONGEST_TEXT]
    return "".join(filter(str.isprintable, " ".join(line.split())))
