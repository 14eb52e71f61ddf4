"""The options that single commands take beside a run's. They lie apart from the commands so that `--help` is quick."""

import ipaddress
import numbers
import re
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, field_validator

from medianrl.options.parsing import Checked, Real, Whole, as_list, as_numbers, plain_value
from medianrl.options.schema import Agents, Chance, Episodes, Folder, Horizon, Keywords, Seed, Workers

MOST_SEEDS, EVALUATION_EPISODES = 10_000, 100
_ADDRESS = "127.0.0.1:7450"


class EnvCheck(Checked):
    env_args: Keywords = Field({}, description="constants to change")
    episodes: Whole = Field(256, ge=1, le=10_000, description="episodes to play, with random actions")
    horizon: Horizon | None = Field(None, description="cap on an episode's steps (default: the environment's)")
    seed: Seed = Field(0, description="decides the episodes")


class Rendering(Checked):
    greedy: bool = Field(False, description="take the likeliest action instead of sampling")
    seed: Seed | None = Field(None, description="decides the episode (default: the run's seed)")
    agent: Whole = Field(0, ge=0, description="play this agent's environment")
    fps: Real | None = Field(None, ge=0.01, le=1e6, description="steps per second (default: the environment's)")
    overwrite: bool = Field(False, description="replace the file if it exists")


class Export(Checked):
    onnx: Folder | None = Field(None, description="the file to write")
    policy: Any = Field(None, description="module:factory, if the policy is a PyTorch module of your own")
    overwrite: bool = Field(False, description="replace the file if it exists")


class Resumption(Checked):
    rounds: Whole | None = Field(None, description="go on to this many rounds in all")
    steps_per_agent: Whole | None = Field(None, description="go on to this many steps per agent in all")
    target_return: Real | None = Field(None, description="a new return to stop at")
    step_size: Real | None = Field(None, description="in place of the one that the run began with")
    exploration: Real | None = Field(None, description="the policy's noise from now on")
    budget: Whole | None = Field(None, description="certified: a new budget of episodes per agent")
    workers: Workers | None = Field(None, description="cores to use (default: all)")
    ray: str | None = Field(None, description="the address of a Ray cluster to run the agents on")
    env: Any = Field(None, description="the environment, if the run was given a Python object")
    env_args: Any = Field(None, description="likewise")
    agent_env_args: Any = Field(None, description="likewise")
    aggregator: Any = Field(None, description="likewise")
    attack: Any = Field(None, description="likewise")
    policy: Any = Field(None, description="likewise")
    algorithm: Any = Field(None, description="likewise")
    optimizer: Any = Field(None, description="likewise")
    outgoing: Any = Field(None, description="likewise")
    pre_aggregation: Any = Field(None, description="likewise")
    torch_device: str | None = Field(None, description="where a PyTorch network runs (default: cpu)")


class Evaluation(Checked):
    episodes: Episodes = Field(100, description="fresh episodes to play; if the agents differ, for each")
    greedy: bool = Field(False, description="take the likeliest action instead of sampling")
    seed: Seed | None = Field(None, description="decides the episodes (default: the run's seed)")
    agent: Whole | None = Field(None, ge=0, description="play only this agent's environment")


class Certification(Checked):
    episodes: Episodes = Field(1000, ge=2, description="fresh episodes for each evaluator")
    delta: Chance = Field(0.05, description="the chance that the certificate is false")
    agents: Agents | None = Field(None, description="evaluators (default: the run's agents)")
    tolerate: Whole | None = Field(
        None, ge=0, description="evaluators that may lie (default: the run's tolerate, or any minority)"
    )
    return_range: Annotated[tuple[Real, Real] | None, BeforeValidator(as_numbers)] = Field(
        None, description="the least and the greatest possible return (default: the environment's, if it is known)"
    )
    against: Any = Field(None, description="bound the gain over this run's policy instead")
    inequality: Literal["maurer-pontil", "hoeffding"] = Field(
        "maurer-pontil", description="each evaluator's bound; hoeffding suits few or widely spread returns"
    )
    greedy: bool = Field(False, description="certify the greedy policy instead of the sampled one")
    seed: Seed | None = Field(None, description="decides the episodes (default: the run's seed)")
    byzantine: Whole = Field(0, ge=0, description="simulation: how many evaluators lie")
    lie: Literal["up", "down", "silent"] = Field("up", description="simulation: what the liars report")


CLONING_OPTIONS = (
    *("env", "env_args", "agent_env_args", "one_instance", "horizon", "action_masks"),
    *("hidden", "activation", "policy", "torch_device", "seed"),
)


class Cloning(Checked):
    steps: Whole | None = Field(None, ge=10, le=10**8, description="of a controller's environment, to fit the clone to")
    observations: Any = Field(None, description="logged ones, in their order, as a vector environment would give them")
    actions: Any = Field(None, description="those that were taken")
    starts: Any = Field(None, description="for each step, whether it starts an episode")
    masks: Any = Field(None, description="for each step, its action mask")
    spaces: Folder | None = Field(None, description="a file from `medianrl spaces`, in place of env")


class Reproduction(Checked):
    env: Literal["both", "CartPole-v1", "CartPoleSwingUp-v0"] = Field("both", description="the tasks to run")
    seeds: Whole = Field(10, ge=1, le=1000, description="runs per curve")
    seed: Seed = Field(0, le=2**62, description="the first of the seeds")
    workers: Workers | None = Field(None, description="runs at a time (default: all cores)")
    out: Folder | None = Field(None, description="the results folder, new or empty (default: a new one under runs/)")


class Sweeping(Checked):
    seeds: Any = Field(10, description="runs per cell: a count, or a list such as 3,5,8")
    seed: Seed = Field(0, le=2**62, description="the first seed, if seeds is a count")
    evaluation_episodes: Episodes = Field(EVALUATION_EPISODES, description="fresh episodes that judge each run")
    greedy: bool = Field(False, description="judge the policy's likeliest actions instead of sampled ones")
    level: Real | None = Field(None, description="count the steps to this return (default: a cell's target_return)")
    metrics: Annotated[tuple[Any, ...], BeforeValidator(as_list)] = Field(
        (), max_length=100, description="your own module:function, from a finished run to a number or a dict of them"
    )
    keep_policies: bool = Field(False, description="save each run's policy in the sweep's folder")
    workers: Workers | None = Field(None, description="runs at a time (default: all cores)")
    ray: str | None = Field(None, description="the address of a Ray cluster to share the runs out on")
    out: Folder | None = Field(None, description="the sweep's folder (default: runs/ and the file's name)")

    @field_validator("seeds")
    @classmethod
    def _count_or_list(cls, given: Any) -> int | list[int]:
        import numpy as np  # too slow for `--help`

        given = plain_value(given) if isinstance(given, str) else given
        if _is_seed(given) and 1 <= given <= MOST_SEEDS:
            return int(given)
        listed = isinstance(given, Sequence | np.ndarray) and 1 <= len(given) <= MOST_SEEDS
        if listed and all(map(_is_seed, given)) and len(set(given)) == len(given):
            return list(map(int, given))
        raise ValueError(f"must be a count from 1 to {MOST_SEEDS:,}, or a list of at most that many different seeds")

    def seed_list(self) -> list[int]:
        return list(range(self.seed, self.seed + self.seeds) if isinstance(self.seeds, int) else self.seeds)


def _is_seed(given: Any) -> bool:
    return isinstance(given, numbers.Integral) and not isinstance(given, bool) and 0 <= int(given) < 2**63


class Reporting(Checked):
    failed_below: Real | None = Field(
        None, description="a seed that ends below this failed (default: halfway from the start to the best cell)"
    )
    score: str = Field("return", description="the column that ranks the runs: return, worst_agent, area or your own")
    against: str | None = Field(None, description="the method that the others are compared with (default: the first)")
    x_axis: Literal["episodes", "round", "steps"] = Field("episodes", description="of the learning curves")
    out: Folder | None = Field(None, description="the report's folder (default: report/ in the sweep's)")


def as_address(given: Any) -> str:
    """A bare port is on loopback. gRPC's other kinds of target, such as unix:, are refused."""
    found = re.fullmatch(r"(?:(\[[0-9a-fA-F:.]+\]|[\w.-]*):)?(\d{1,5})", str(given).strip(), re.ASCII)
    if not found or not 0 < int(found[2]) < 65_536 or found[1] in ("unix", "unix-abstract", "vsock", "external"):
        raise ValueError("must be HOST:PORT with a port from 1 to 65535, such as 10.0.0.5:7450 or [::1]:7450")
    return f"{found[1] or '127.0.0.1'}:{int(found[2])}"


def is_loopback(address: str) -> bool:
    host = address.rpartition(":")[0].strip("[]")
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


MOST_AGENTS = 10_000
Address = Annotated[str, BeforeValidator(as_address)]
Seconds = Annotated[Real, Field(gt=0, le=1e9)]
AgentList = Annotated[tuple[Annotated[Whole, Field(ge=0)], ...], BeforeValidator(as_numbers)]

# A run's options that describe an environment. Each agent has its own.
AGENT_OPTIONS = ("env", "env_args", "one_instance")
SPACES_OPTIONS = ("env", "env_args", "horizon")
# A run's options that have no meaning on a server, with the reason.
SIMULATION_OPTIONS = {
    **dict.fromkeys(("byzantine", "attack", "attackers", "secret_coins"), "stage a drill with `join --attack` instead"),
    **dict.fromkeys(("agent_env_args", "one_instance"), "each agent names its own environment when it joins"),
    "ray": "a fleet's agents run where they join from",
}
SERVED_ALGORITHMS = ("gm-fedreinforce", "ppo", "certified", "res-nharpg")


class Enrolment(Checked):
    agents: Whole | None = Field(
        None, ge=1, le=MOST_AGENTS, description="how many in all; a larger number adds agents (default: 10 at first)"
    )
    shut_out: AgentList = Field((), description="agents whose certificates are no longer to be accepted")
    renew: AgentList = Field((), description="agents that get a new key, in place of the old one")
    renew_server: bool = Field(False, description="give the server a new key")
    request: bool = Field(False, description="on a device: make its key, and a request for a certificate")
    enrol: Folder | None = Field(None, description="a device's certificate or request; with renew, for that agent")
    days: Whole = Field(730, ge=1, le=7300, description="how long the new certificates last")


class Listening(Checked):
    listen: Address = Field(_ADDRESS, description="HOST:PORT; 0.0.0.0:PORT opens it to other machines")
    credentials: Folder | None = Field(None, description="the server's folder of keys, such as keys/server")
    deadline: Seconds = Field(60.0, description="seconds that a round waits for reports")
    patience: Seconds | None = Field(
        None,
        description="seconds below quorum before it gives up (default: ten deadlines, at least 60; forever: none)",
    )

    @property
    def longest_wait(self) -> float:
        return self.patience or max(10 * self.deadline, 60)


class Serving(Listening):
    spaces: Folder | None = Field(None, description="a file from `medianrl spaces`, if env cannot be made here")


class FleetCertification(Listening):
    tasks_differ: bool = Field(False, description="over a fleet: also bound each agent's return on its own task")


class Rollback(Checked):
    to: Whole = Field(ge=0, description="the round whose policy is to come back; 0 is the first policy")


class Joining(Checked):
    address: Address = Field(_ADDRESS, description="the server's HOST:PORT")
    credentials: Folder | None = Field(None, description="this agent's folder of keys, such as keys/agent-0")
    server_name: Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:-]+$")] | None = Field(
        None, description="the host name in the server's certificate, if it is not that of the address"
    )
    out: Folder | None = Field(None, description="a folder for the latest policy and this agent's state")
    seed: Seed | None = Field(None, description="decides this agent's episodes (default: a secret one)")
    policy: Any = Field(None, description="module:factory, if the run trains a PyTorch module of your own")
    torch_device: str = Field("cpu", description="where a PyTorch network runs, such as cuda")
    algorithm: Any = Field(None, description="module:Name, if the run's algorithm has a learner of your own")
    outgoing: Any = Field(None, description="what to do to each gradient before sending (default: as the server says)")
    attack: Any = Field(None, description="a drill: lie with this attack, such as sign-flip, or your own module:name")
    patience: Seconds = Field(3600.0, description="seconds without a server before it gives up")
    stay: bool = Field(False, description="when the run ends, wait for the next one, or for a certify")
    memory: Real = Field(2.0, ge=0.01, le=1e6, description="GB; it refuses work that would take more")
    workers: Workers | None = Field(None, description="cores to use (default: all)")
