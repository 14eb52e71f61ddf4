"""Why a run is not learning, in words."""

import logging
from collections.abc import Mapping
from typing import Any

import numpy as np

from medianrl.core.errors import AgentFailure, InputError
from medianrl.options.schema import Options
from medianrl.storage.agent_log import AgentRows

_PATIENCE = 10


class StallWatch:
    """Warns once of each cause, as soon as it is plain."""

    def __init__(self, options: Options) -> None:
        self._options, self._told = options, set[str]()
        self._zero_rounds, self._has_moved, self._some_signal = 0, False, False

    def see(self, metrics: Mapping[str, float], agents: AgentRows) -> None:
        options, present = self._options, int(metrics["reports"])
        if held_back(metrics, options):
            self._warn(
                "absences",
                f"absences hold training back: no step in round {metrics['round']}, when {present} of {options.agents}"
                " agents reported; too few of them agree to rule out a lying minority",
            )
        elif metrics["gradient_norm"] == 0:
            self._zero_rounds += 1
            _, distances, weights = agents.figures.T
            self._some_signal |= bool(np.any(distances > 0) and weights.any())  # a filter may have kept no report
        self._has_moved |= metrics["gradient_norm"] > 0
        if self._some_signal and not self._has_moved and self._zero_rounds >= min(_PATIENCE, options.rounds):
            self._warn("rare", f"nothing is learnt so far: {RARE_REWARDS}")

    def _warn(self, cause: str, message: str) -> None:
        if cause not in self._told:
            self._told.add(cause)
            logging.getLogger("medianrl").warning(message)


RARE_REWARDS = (
    "only a minority of the agents see their rewards vary, and the aggregate ignores any minority;"
    " raise episodes until most agents meet a reward"
)


def held_back(metrics: Mapping[str, Any], options: Options) -> Any:
    """Whether absent agents kept the server from stepping. It works on one round's figures, and on columns."""
    outvoted = (metrics.get("stand_ins", 0) > 0) & (metrics["gradient_norm"] == 0)
    return (metrics["reports"] < (options.quorum or 0)) | outvoted


_MOST_CAUSES, _FAILED_ROUNDS = 10, 3


def check_callback(callback: object) -> None:
    if callback is not None and not callable(callback):
        raise InputError(f"callback: must be a function, not {type(callback).__name__}")


def asks_to_stop(answer: object) -> bool:
    """Only True does, so that a callback may return whatever its last call gave."""
    import numpy as np  # `train --help` imports this module

    return isinstance(answer, bool | np.bool_) and bool(answer)


class FailureWatch:
    """Tells each new cause of failure once, and gives up when every agent keeps failing."""

    def __init__(self, agents: int, rounds: int) -> None:
        self._agents, self._patience, self._told, self._streak = agents, min(_FAILED_ROUNDS, rounds), set[str](), 0

    def see(self, round: int, failures: Mapping[int, str]) -> None:
        for agent, cause in failures.items():
            if cause not in self._told and len(self._told) < _MOST_CAUSES:
                self._told.add(cause)
                logging.getLogger("medianrl").warning("agent %d failed in round %d: %s", agent, round, cause)
        self._streak = self._streak + 1 if len(failures) == self._agents else 0
        if self._streak == self._patience:
            raise AgentFailure(f"every agent failed in round {round}{', again' * (self._streak > 1)}: {cause}")
