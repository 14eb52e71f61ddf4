"""A heat pump's own control loop, which learns with its fleet. docs/reference/devices.md has the server's commands.

python device.py 127.0.0.1:7450 keys/agent-0 state-0
"""

import logging
import sys
import time

from better_controller import HeatPump, thermostat

import medianrl

SECONDS_PER_STEP = 0.02  # a real house takes half an hour

if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    address, credentials, out = sys.argv[1:]
    plant = HeatPump()
    observation, _ = plant.reset()
    with medianrl.Device(
        address,
        credentials=credentials,
        observation_space=plant.observation_space,
        action_space=plant.action_space,
        out=out,
        fallback=thermostat,
    ) as device:
        while True:
            action = device.act(observation)
            time.sleep(SECONDS_PER_STEP)
            observation, reward, terminated, truncated, info = plant.step(action)
            device.record(observation, reward, terminated, truncated, info)
