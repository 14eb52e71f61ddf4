"""The episodes that a rival's server plays for itself, in the first agent's environment."""

import numpy as np

from medianrl.agent.jobs import Simulator
from medianrl.agent.reporting import Learner
from medianrl.agent.simulation import open_simulator
from medianrl.arrays import Floats
from medianrl.envs.task import Task
from medianrl.errors import AgentFailure
from medianrl.messages import Request


class ServerSampler:
    """Opens nothing until it is called."""

    def __init__(self, task: Task, learner: Learner) -> None:
        self._task, self._learner = task, learner
        self._simulator: Simulator | None = None

    def __call__(self, request: Request, earlier: Floats, per_step: bool) -> tuple[Floats, float, int]:
        self._simulator = self._simulator or open_simulator(self._task, 1)
        learnt, weights = self._learner.correction(self._simulator, request, earlier, per_step)
        for failure in learnt.failures.values():
            raise AgentFailure(f"the server's environment failed: {failure}")
        return learnt.gradients[0], float(np.concatenate(weights).mean()), learnt.steps

    def close(self) -> None:
        if self._simulator:
            self._simulator.close()
