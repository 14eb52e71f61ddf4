"""A server algorithm of your own, with an option and a learner: signed steps on each agent's worst episodes."""

import numpy as np

import medianrl
from medianrl.plugins import FedReinforce, Reinforce


class Cautious(Reinforce):
    share: float = 0.5

    def weigh(self, episodes):
        """Learn only from the `share` of the episodes that earned least."""
        returns = episodes.rewards.sum(axis=0)
        return episodes.weights * (returns <= np.quantile(returns, self.share))


class Signs(FedReinforce):
    learner_type = Cautious
    dead_zone: float = 0.0

    @classmethod
    def with_defaults(cls, options, task):
        return super().with_defaults(options.with_defaults(optimizer="sgd", step_size=0.02), task)

    def follow(self, state, aggregate):
        """Step along the signs of the aggregate, but not where it is small."""
        sizes = abs(aggregate.vector)
        return self.step(state, np.sign(aggregate.vector) * (sizes > self.dead_zone * sizes.mean()))


if __name__ == "__main__":
    print(medianrl.train(algorithm=Signs, byzantine=3).evaluate().mean())
