"""Ten heat pumps that never reset improve on their thermostat, while much goes wrong.

Two lie, one has a stuck sensor, one is slow, one is enrolled midway, and each loses 1% of its readings. The server is
killed five times, and devices at random. After one kill, the checkpoint's policy is replaced by a bad one.
"""

import argparse
import itertools
import runpy
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from fleet_tools import command, free_address, python, wait_until

import medianrl
from medianrl.storage.checkpoint import encode_checkpoint, read_checkpoint

EXAMPLE = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "better_controller.py"))
FLEET, thermostat = EXAMPLE["FLEET"], EXAMPLE["thermostat"]
SLOW, STUCK, LIARS, LATE = 2, 4, {1: "sign-flip", 7: "gaussian"}, 9


def control(root, address, agent, period):
    """Appends three numbers for each step: the seconds in `act`, the periods by which it was late, and the version."""
    plant, rng = FLEET["env"](**FLEET["agent_env_args"][agent]), np.random.default_rng()
    spaces = {"observation_space": plant.observation_space, "action_space": plant.action_space}
    own = {"credentials": root / "keys" / f"agent-{agent}", "out": root / f"state-{agent}", "attack": LIARS.get(agent)}
    reading, period = plant.reset()[0], period * (3 if agent == SLOW else 1)
    with (
        medianrl.Device(address, **spaces, **own, fallback=thermostat) as device,
        (root / f"steps-{agent}").open("ab", buffering=0) as log,
    ):
        for due in itertools.count(time.perf_counter(), period):
            time.sleep(max(due - time.perf_counter(), 0))
            began = time.perf_counter()
            action = device.act(reading)
            ended = time.perf_counter()
            assert np.isfinite(action).all()
            log.write(np.array([ended - began, (ended - due) / period, device.version], float).tobytes())
            reading, *outcome = plant.step(action)
            reading[0] = np.nan if rng.random() < 0.01 else 19.0 if agent == STUCK else reading[0]
            device.record(reading, *outcome)


def spoil(folder):
    """The pump stays off. Gives the first round that is played so."""
    policy, progress = read_checkpoint(folder)
    params = policy.params.copy()
    params[policy.model.output_bias[0]] -= 2
    progress = progress._replace(server=progress.server._replace(params=params))
    (folder / "checkpoint.safetensors").write_bytes(encode_checkpoint(policy.model, progress))
    return progress.server.round


def drill(root, rounds, period, seed):
    keys, folder, address, rng = root / "keys", root / "run", free_address(), np.random.default_rng(seed)
    medianrl.credentials(keys, agents=LATE)
    start = medianrl.clone(thermostat, **FLEET, seed=seed)
    spaces = medianrl.write_spaces(root / "plant.json", env=FLEET["env"], horizon=FLEET["horizon"])
    medianrl.train(**FLEET, init=start, steps_per_agent=100, workers=1)  # compiles once, not ten times
    serve = ["serve", "--forever", "--listen", address, "--credentials", keys / "server", "--spaces", spaces]
    serve += ["--init", start.save(root / "start.safetensors"), "--log-info", "discomfort", "--out", folder]

    def reach(share):
        wait_until(lambda: time.sleep(0.2) or medianrl.status(folder).server.round >= share * rounds, 600)

    with ExitStack() as processes:
        log = processes.enter_context((root / "server.log").open("w"))

        def device(agent):
            words = "--device", root, address, agent, "--period", period
            return processes.enter_context(python(__file__, *words, log=sys.stderr))

        devices = []
        for agent in range(LATE):  # one by one, since here they share two cores
            devices.append(device(agent))
            wait_until((root / f"steps-{agent}").exists)
        server = processes.enter_context(command(*serve, log=log))
        wait_until((folder / "run.json").exists)
        for kill in range(1, 6):
            reach((kill - 0.5) / 6)
            devices[victim := rng.integers(len(devices))].kill()
            devices[victim].wait()
            devices[victim] = device(victim)
            reach(kill / 6)
            server.kill()
            server.wait()
            if kill == 4:
                spoilt = spoil(folder)
            server = processes.enter_context(command(*serve, log=log))
            if kill == 3:
                reach(0.53)
                medianrl.credentials(keys, agents=LATE + 1)
                devices.append(device(LATE))
        reach(1)
        print(status := medianrl.status(folder))
        alive = all(each.poll() is None for each in (server, *devices))
    return medianrl.load_run(folder), start, status, spoilt, alive


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=180)
    parser.add_argument("--period", type=float, default=0.02, help="seconds between control steps")
    parser.add_argument("--seed", type=int, default=0, help="of the clone and the kills")
    parser.add_argument("--device", nargs=3, help=argparse.SUPPRESS)
    asked = parser.parse_args()
    if asked.device:
        return control(Path(asked.device[0]), asked.device[1], int(asked.device[2]), asked.period)
    with tempfile.TemporaryDirectory() as name:
        run, start, status, spoilt, alive = drill(root := Path(name), asked.rounds, asked.period, asked.seed)
        steps = np.concatenate([np.fromfile(file) for file in root.glob("steps-*")]).reshape(-1, 3)
        print(*(line for line in (root / "server.log").read_text().splitlines() if "back to" in line), sep="\n")
    seconds, missed = steps[~np.isnan(steps[:, 2]), 0], int((steps[:, 1] > 1).sum())
    print(f"{len(steps):,} control steps, {missed} missed; the latest came after {steps[:, 1].max():.2f} periods")
    print(
        "act in ms: median {:.3f}, 99th percentile {:.3f}, most {:.1f}".format(
            *1e3 * np.quantile(seconds, [0.5, 0.99, 1])
        )
    )
    lasted = int(run.metrics["rollback"][spoilt - 1 :].argmax()) + 1
    print(f"the bad policy of round {spoilt} was played for {lasted} rounds")
    first, last = (np.nanmean(part) for part in (run.metrics["return"][:5], run.metrics["return"][-20:]))
    print(f"the fleet's return, with its noise: {first:.1f} in the first 5 rounds, {last:.1f} in the last 20")
    print(f"the thermostat's: {(theirs := start.closeness.controller_return):.1f}")
    named = {own.agent for own in status.server.agents if own.verdict}
    print(f"named: {sorted(named)}; faulty: {sorted({STUCK, *LIARS})}")
    is_quick = not missed and np.quantile(seconds, 0.99) < 1e-3
    sys.exit(not (alive and is_quick and lasted <= 3 and last > theirs and named == {STUCK, *LIARS}))


if __name__ == "__main__":
    main()
