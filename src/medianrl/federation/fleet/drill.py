"""An agent that lies on purpose. It has only its own episodes to go by."""

import struct
from collections.abc import Callable, Mapping
from typing import Any

from medianrl.aggregators.rules import GeometricMedian
from medianrl.arrays import State
from medianrl.attacks.adversary import Adversary
from medianrl.attacks.catalogue import ATTACKS, build_attack
from medianrl.config import Options
from medianrl.errors import InputError
from medianrl.federation.fleet import wire
from medianrl.messages import Report, Request
from medianrl.policies.architecture import Architecture
from medianrl.server.defence import Defence

# The others place their rows by the honest reports' spread, and alone would send an honest gradient or none.
LONE_ATTACKS = (
    *("sign-flip", "gaussian", "ipm", "adaptive", "steer"),
    *("random-action", "reward-flip", "non-finite", "silent", "none"),
)


def checked_attack(given: Any) -> Any:
    attack = Options.check({"attack": given}).attack
    build_attack(attack)
    name = attack.partition("(")[0].strip() if isinstance(attack, str) else None
    if name in ATTACKS and name not in LONE_ATTACKS:
        raise InputError(
            f"attack: {name} needs the honest agents' reports, which an agent never sees;"
            f" simulate it with train, or choose from {', '.join(LONE_ATTACKS)}"
        )
    return attack


class Drill:
    def __init__(self, attack: Any, agent: int, seed: int, architecture: Architecture) -> None:
        options = Options.check({"attack": attack, "agents": agent + 1, "byzantine": 1, "seed": seed})
        self._adversary = Adversary(options, Defence(GeometricMedian(), 0, seed), architecture.output_bias)
        self._state: State = {}

    def answer(self, request: Request, own: Mapping[int, Report], steps: int, poisoned: Callable[..., Any]) -> bytes:
        messages, self._state, _ = self._adversary.corrupt(request, own, self._state, {}, poisoned)
        if not messages:
            return wire.encode_failure("")
        (message,), (honest,) = messages.values(), own.values()
        try:
            return wire.encode_report(message, steps) if message.keys() == honest.keys() else b"?"
        except (TypeError, ValueError, struct.error):  # the wire has no place for it, so it arrives malformed
            return b"?"
