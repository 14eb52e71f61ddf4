"""One agent's policy gradient, for a training loop of the user's own."""

from contextlib import closing
from typing import Any, NamedTuple

import numpy as np

from medianrl.core.arrays import State
from medianrl.core.errors import AgentFailure
from medianrl.core.messages import Request
from medianrl.learners.reinforce import report_fields
from medianrl.storage.options_file import gather_options
from medianrl.training.plan import make_plan

__all__ = ["Estimate", "policy_gradient"]


class Estimate(NamedTuple):
    gradient: State
    """Named and shaped like the policy's tensors. It points towards higher returns."""
    mean_return: float


def policy_gradient(policy: Any, /, **options: Any) -> Estimate:
    """Play `episodes` episodes of `env`. The policy is anything that `init` takes; the options are those of `train`.

    The same `seed` plays the same episodes, so give each agent and round its own.
    """
    # The gradient is that of the tensors as they are given, so there is none of a warm start's rescaling.
    fixed = {"agents": 1, "init": policy, "max_kl": 0}
    asked = gather_options(None, {"workers": 1, **options, **fixed}).with_direct(options)
    with make_plan(asked) as plan, closing(plan.simulate()) as transport:
        model, params, scaling = plan.policy.model, plan.policy.params, plan.policy.scaling
        request = Request(1, params, scaling, range(asked.episodes), report_fields(model, measuring=False))
        (reports, failures, _, _), _ = transport.ask(request, np.arange(1), {})
    if failures:
        raise AgentFailure(f"the environment failed: {failures[0]}")
    return Estimate(model.tensors(reports[0]["gradient"]), reports[0]["mean_return"])
