"""A thousand agents, each with its own certificate and connection, train CartPole in a few processes."""

import argparse
import asyncio
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import grpc
import numpy as np
import psutil
from fleet_tools import free_address, is_listening, python, wait_until

import medianrl
from medianrl.options.commands import Joining
from medianrl.options.schema import Options
from medianrl.storage.agent_folder import AgentFolder
from medianrl.transport.grpc import wire
from medianrl.transport.grpc.agent import Agent
from medianrl.transport.grpc.certificates import load_identity
from medianrl.transport.grpc.client import open_channel
from medianrl.transport.grpc.sites import Environment


async def attend(address, keys, agent):
    """`join`'s agent, on a coroutine. With `join` itself, three threads an agent would swamp one machine."""
    site = Environment(Options(agents=1), workers=1)
    member = Agent(site, Joining(), AgentFolder(None), lambda round, mean_return: None)
    async with open_channel(address, load_identity(keys / f"agent-{agent}", "agent"), 2**20, grpc.aio) as channel:
        stream = channel.stream_stream(f"/{wire.SERVICE}/{wire.METHOD}")(wait_for_ready=True)
        await stream.write(member.hello)
        member.accept(await stream.read())
        while message := await stream.read():
            call_id, call = wire.unframe(message)
            await stream.write(wire.frame(call_id, member.answer(call)))


async def crowd(address, keys, first, step, agents):
    wait_until(lambda: is_listening(address))
    await asyncio.gather(*(attend(address, Path(keys), agent) for agent in range(int(first), int(agents), int(step))))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--agents", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=100)
    parser.add_argument("--processes", type=int, default=2)
    parser.add_argument("--crowd", nargs=5, help=argparse.SUPPRESS)
    asked = parser.parse_args()
    if asked.crowd:
        return asyncio.run(crowd(*asked.crowd))

    options = {"episodes": 2, "hidden": (), "rounds": asked.rounds}
    medianrl.train(**options | {"rounds": 1})  # compiles once
    with tempfile.TemporaryDirectory() as root, ExitStack() as stack:
        keys, address = medianrl.credentials(Path(root) / "keys", agents=asked.agents).folder, free_address()
        crowds = [
            stack.enter_context(
                python(__file__, "--crowd", address, keys, first, asked.processes, asked.agents, log=None)
            )
            for first in range(asked.processes)
        ]
        run = medianrl.serve(listen=address, credentials=keys / "server", deadline=120, patience=120, **options)
        statuses = [process.wait(120) for process in crowds]
    metrics = run.metrics
    print(f"{len(metrics['round'])} rounds with {metrics['reports'].min()} to {metrics['reports'].max()} reports")
    print(f"last return {metrics['return'][-1]:.1f}; median round {np.median(np.diff(metrics['seconds'])):.3f} s")
    print(f"server's memory {psutil.Process().memory_info().rss / 1e6:.0f} MB; the crowds' exit statuses {statuses}")
    sys.exit(bool(any(statuses) or metrics["reports"].min() < asked.agents))


if __name__ == "__main__":
    main()
