"""The options of `credentials`, `spaces`, `serve` and `join`, beside those of a run."""

import ipaddress
import re
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from medianrl.options.parsing import Checked, Real, Whole, as_numbers
from medianrl.options.schema import Folder, Seed, Workers

DEFAULT = "127.0.0.1:7450"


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
    **dict.fromkeys(("byzantine", "attack", "attackers"), "stage a drill with `join --attack` instead"),
    **dict.fromkeys(("agent_env_args", "one_instance"), "each agent names its own environment when it joins"),
    "ray": "a fleet's agents run where they join from",
}
ALGORITHMS = ("gm-fedreinforce", "certified")


class Enrolment(Checked):
    agents: Whole | None = Field(
        None, ge=1, le=MOST_AGENTS, description="how many in all; a larger number adds agents (default: 10 at first)"
    )
    shut_out: AgentList = Field((), description="agents whose certificates are no longer to be accepted")
    renew: AgentList = Field((), description="agents that get a new key, in place of the old one")
    renew_server: bool = Field(False, description="give the server a new key")
    days: Whole = Field(730, ge=1, le=7300, description="how long the new certificates last")


class Listening(Checked):
    listen: Address = Field(DEFAULT, description="HOST:PORT; 0.0.0.0:PORT opens it to other machines")
    credentials: Folder | None = Field(None, description="the server's folder of keys, such as keys/server")
    deadline: Seconds = Field(60.0, description="seconds that a round waits for reports")
    patience: Seconds | None = Field(
        None, description="seconds below quorum before it gives up (default: ten deadlines, and at least 60)"
    )

    @property
    def longest_wait(self) -> float:
        return self.patience or max(10 * self.deadline, 60)


class Serving(Listening):
    spaces: Folder | None = Field(None, description="a file from `medianrl spaces`, if env cannot be made here")


class FleetCertification(Listening):
    tasks_differ: bool = Field(False, description="over a fleet: also bound each agent's return on its own task")


class Joining(Checked):
    address: Address = Field(DEFAULT, description="the server's HOST:PORT")
    credentials: Folder | None = Field(None, description="this agent's folder of keys, such as keys/agent-0")
    seed: Seed | None = Field(None, description="decides this agent's episodes (default: a secret one)")
    attack: Any = Field(None, description="a drill: lie with this attack, such as sign-flip, or your own module:name")
    patience: Seconds = Field(3600.0, description="seconds without a server before it gives up")
    stay: bool = Field(False, description="when the run ends, wait for the next one, or for a certify")
    memory: Real = Field(2.0, ge=0.01, le=1e6, description="GB; it refuses work that would take more")
    workers: Workers | None = Field(None, description="cores to use (default: all)")
