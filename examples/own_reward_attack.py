"""An attack of your own on rewards. The attackers learn from them as honest agents would."""

import medianrl


class Bribe:
    """Pays `size` more for each step that takes the first action."""

    def __init__(self, size=5.0):
        self.size = size

    def alter_rewards(self, rewards, play):
        return rewards + self.size * (play.actions[:, 0] == 0)


if __name__ == "__main__":
    print(medianrl.train(aggregator="mean", byzantine=3, attack=Bribe).evaluate().mean())
