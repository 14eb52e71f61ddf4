"""An agent's whole side of a run: its algorithm's learner, with any local steps and any `outgoing`."""

from medianrl.learners.base import Learner
from medianrl.learners.local_steps import LocalSteps
from medianrl.learners.outgoing import Outgoing
from medianrl.options.schema import Options


def wrapped(learner: Learner, options: Options) -> Learner:
    learner = LocalSteps(learner, options.local_steps) if options.local_steps > 1 else learner
    return learner if options.outgoing is None else Outgoing(learner, options.outgoing)
