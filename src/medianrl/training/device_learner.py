"""A `Device`'s other process, which talks to the server and works out the gradients."""

import logging
import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from medianrl.core.errors import InputError, cause
from medianrl.envs.task import Task
from medianrl.options.commands import Joining
from medianrl.sampling.recorded import Release, Step
from medianrl.storage.agent_folder import AgentFolder
from medianrl.training.join import connect
from medianrl.transport.grpc.agent import Agent
from medianrl.transport.grpc.sites import Plant

_FIRST_PAUSE, _LONGEST_PAUSE = 1.0, 30.0
_log = logging.getLogger("medianrl")


class Line(NamedTuple):
    """Of the learner's log. An error says why the device cannot learn."""

    level: int
    text: str


@contextmanager
def learning(
    task: Task, joining: Joining, out: Path | None, release: Release | None
) -> Iterator[Callable[[tuple[list[Step], float]], list[Any]]]:
    """The learner's process, as a worker's service."""
    folder, stop = AgentFolder(out), threading.Event()
    plant = Plant(task, folder, release)

    class Forward(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            plant.tell(Line(record.levelno, record.getMessage()))

    _log.setLevel(logging.INFO)
    _log.addHandler(Forward())
    _log.propagate = False
    with closing(Agent(plant, joining, folder, lambda round, mean_return: None)) as agent:
        thread = threading.Thread(target=_stay, args=(agent, joining, stop), daemon=True)
        thread.start()
        try:
            yield lambda message: plant.exchange(*message)
        finally:
            stop.set()
            thread.join(1.0)


def _stay(agent: Agent, joining: Joining, stop: threading.Event) -> None:
    """A refusal may be lifted, and a certificate renewed. So whatever goes wrong, it tries again."""
    pause = _FIRST_PAUSE
    while not stop.is_set():
        began = time.monotonic()
        try:
            client = connect(joining.model_copy(update={"patience": math.inf}), stop.is_set)
            while client.run(agent):
                agent.conclude()
        except Exception as error:
            _log.error("not learning: %s", error if isinstance(error, InputError) else cause(error))
        pause = _FIRST_PAUSE if time.monotonic() > began + _LONGEST_PAUSE else min(1.5 * pause, _LONGEST_PAUSE)
        stop.wait(pause)
