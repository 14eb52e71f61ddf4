"""Who a round waits for, on a clock that jumps to the next event."""

import asyncio
import itertools
import selectors
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest

from medianrl.transport.grpc.attendance import Attendance, Call

DEADLINE, USUAL = 10.0, 1.0


class Clock(selectors.DefaultSelector):
    now = 0.0

    def select(self, timeout):
        self.now += timeout
        return []


@pytest.fixture
def rounds(monkeypatch):
    """Gives each round's seconds and its valid agents. An agent is a function that gives the seconds for a round."""
    clock = Clock()
    monkeypatch.setattr(
        "medianrl.transport.grpc.attendance.time", SimpleNamespace(monotonic=lambda: clock.now, time=lambda: clock.now)
    )

    async def attend(attendance, agent, seconds_for):
        attendance.present[agent] = None
        while True:
            call = await attendance.next_call(agent)
            if (seconds := seconds_for(call.id)) == "reconnect":
                await asyncio.sleep(USUAL / 3)
                attendance.expect(agent)
            else:
                await asyncio.sleep(seconds)
                attendance.receive(agent, call, b"")

    async def serve(agents, count, invalid):
        attendance, played = Attendance(range(len(agents)), 10 * DEADLINE, 1), []
        tasks = [asyncio.create_task(attend(attendance, *each)) for each in enumerate(agents)]
        await asyncio.sleep(0)  # they connect
        for _ in range(count):
            began, call = (
                clock.now,
                Call("", b"", lambda agent, _: agent not in invalid, len(agents) // 2 + 1, DEADLINE),
            )
            await attendance.broadcast(call, lambda: None)
            played.append((clock.now - began, call.answered - set(invalid)))
        for task in tasks:
            task.cancel()
        return np.array([seconds for seconds, _ in played]), [valid for _, valid in played]

    with closing(asyncio.SelectorEventLoop(clock)) as loop:
        loop.time = lambda: clock.now
        yield lambda agents, count, invalid=(): loop.run_until_complete(serve(agents, count, invalid))


def prompt(round):
    return USUAL


def test_an_agent_that_is_always_late_costs_one_deadline(rounds):
    seconds, _ = rounds([prompt, prompt, lambda round: 1.1 * DEADLINE], 200)
    np.testing.assert_allclose(seconds, [DEADLINE] + [USUAL] * 199)


def alternating():
    times = itertools.cycle([1.1 * DEADLINE, 0.1])
    return lambda round: next(times)


@pytest.mark.slow
@pytest.mark.parametrize(
    "minority",
    [
        lambda turn: alternating(),
        lambda turn: lambda round: "reconnect",
        lambda turn: lambda round: 1.01 * DEADLINE if round % 4 == turn else 0.1,
    ],
    ids=["alternates", "reconnects", "takes turns"],
)
def test_a_minority_wastes_about_a_tenth_of_the_time_at_most(rounds, minority):
    seconds, _ = rounds([prompt] * 5 + [minority(turn) for turn in range(4)], 1500)
    assert (seconds - USUAL).sum() < seconds.sum() / 10 + 5 * DEADLINE


@pytest.mark.parametrize("usual", [0.5, 1.2, 9.5])
def test_an_agent_that_recovers_gets_back_in_beside_one_that_does_not(rounds, usual):
    _, valid = rounds([prompt] * 3 + [alternating(), lambda round: 15 if round < 30 else usual], 300)
    assert all(4 in agents for agents in valid[-50:])


def test_an_agent_that_is_not_awaited_counts_when_it_is_in_time(rounds):
    _, valid = rounds([prompt] * 3 + [lambda round: "reconnect", lambda round: 11.5 if round == 2 else 0.5], 12)
    assert [4 in agents for agents in valid] == [True, False, False, False] + [True] * 8


def test_a_late_agent_is_asked_at_once_if_the_quorum_needs_it(rounds):
    _, valid = rounds([prompt, lambda round: USUAL if round == 1 else 1e9, lambda round: 12 if round == 1 else 1], 2)
    assert valid == [{0, 1}, {0, 2}]


def test_prompt_nonsense_cannot_close_a_round_on_the_slow_and_honest(rounds):
    _, valid = rounds([prompt] * 4 + [lambda round: 1.5 * DEADLINE], 20, invalid=(0, 1))
    assert valid == [{2, 3, 4}] * 20


def test_a_silent_minority_cannot_keep_a_failed_round_open_until_the_run_ends(rounds):
    seconds, valid = rounds([prompt] * 3 + [lambda round: 1e9] * 2, 2, invalid=(0,))
    assert (valid, seconds[1]) == ([{1, 2}] * 2, pytest.approx(DEADLINE))
