"""From an existing thermostat to a better one, on ten houses that differ. Three of them lie."""

import gymnasium
import numpy as np

import medianrl


class HeatPump(gymnasium.Env):
    """A house, in steps of half an hour. Power is dear in the evening, and 20 to 23 degrees are comfortable.

    It sees the temperatures inside and outside and the time of day, and sets the pump's share of full power.
    """

    observation_space = gymnasium.spaces.Box(-50, 80, (4,))
    action_space = gymnasium.spaces.Box(0, 1, (1,))

    def __init__(self, leak=0.03):
        self.leak = leak

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.inside, self.weather, self.hour = self.np_random.uniform(20, 22), 5.0, 0.0
        return self.reading(), {}

    def reading(self):
        angle = np.pi * self.hour / 12
        return np.float32([self.inside, self.weather - 3 * np.cos(angle), np.cos(angle), np.sin(angle)])

    def step(self, action):
        power, price = float(action[0]), 3 if 16 <= self.hour < 20 else 1
        self.inside += 1.5 * power - self.leak * (self.inside - float(self.reading()[1]))
        self.weather += 0.05 * (5 - self.weather) + self.np_random.normal(0, 0.3)
        self.hour = (self.hour + 0.5) % 24
        discomfort = max(20 - self.inside, self.inside - 23, 0)
        return self.reading(), -price * power - discomfort, False, False, {"discomfort": discomfort}


def thermostat(observation):
    return np.clip([0.5 * (22.5 - observation[0])], 0, 1)


FLEET = {"env": HeatPump, "agent_env_args": [{"leak": 0.02 + 0.002 * house} for house in range(10)], "horizon": 48}

if __name__ == "__main__":
    start = medianrl.clone(thermostat, **FLEET)
    print(f"a day costs {-start.closeness.controller_return:.1f} with the thermostat,")
    print(f"{-start.closeness.greedy_return:.1f} with its clone,")

    run = medianrl.train(**FLEET, init=start, steps_per_agent=10_000, byzantine=3, workers=1)
    print(f"and {-run.evaluate(20, greedy=True).mean():.1f} after training. Suspects: {sorted(run.agents.suspects())}")
    run.policy.save("thermostat.safetensors", overwrite=True)
