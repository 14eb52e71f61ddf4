"""What a user's own algorithm and learner are built from. docs/reference/plugins.md explains them."""

from medianrl.aggregators.rule import Aggregate
from medianrl.algorithms.base import Algorithm, ServerState, Update
from medianrl.algorithms.defence import Admitted
from medianrl.algorithms.fedreinforce import FedReinforce
from medianrl.algorithms.ppo import PPO
from medianrl.core.messages import Replies, Request
from medianrl.learners.base import Learner
from medianrl.learners.ppo import PPOLearner
from medianrl.learners.reinforce import Episodes, Reinforce

__all__ = [
    "PPO",
    "Admitted",
    "Aggregate",
    "Algorithm",
    "Episodes",
    "FedReinforce",
    "Learner",
    "PPOLearner",
    "Reinforce",
    "Replies",
    "Request",
    "ServerState",
    "Update",
]
