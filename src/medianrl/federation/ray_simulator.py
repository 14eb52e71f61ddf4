"""Playing many agents' episodes on a Ray cluster. The agents' state stays with the driver, so a worker can be lost."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial

from medianrl.agent.blocks import Blocks
from medianrl.agent.jobs import GROUP_LIMIT, Job, Played
from medianrl.agent.simulation import open_simulator
from medianrl.arrays import Ints
from medianrl.config import Options
from medianrl.envs.finding import open_task
from medianrl.envs.task import Task
from medianrl.errors import AgentFailure
from medianrl.federation.ray_pool import Lost, RayPool
from medianrl.parcels import Packer, Parcel


class RaySimulator:
    def __init__(self, task: Task, address: str, options: Options) -> None:
        # The server's pieces stay here, and need not pickle.
        parcel = Packer()(options.model_copy(update=dict.fromkeys(("aggregator", "attack", "init"))), task)
        self._pool = RayPool(address, options.workers, partial(_playing, parcel))

    def play(self, job: Job) -> Iterator[Played]:
        blocks = Blocks(job.agents, job.episodes, lane_bytes=1, workers=self._pool.size)  # the largest that are even
        early, following = dict[int, list[Played]](), 0
        for index, answer in self._pool.answers(_jobs(job, groups) for groups in blocks):
            if isinstance(answer, Lost):
                raise AgentFailure(f"a share of the episodes could not be played: {answer.cause}")
            early[index] = answer
            while following in early:
                yield from early.pop(following)
                following += 1

    def close(self) -> None:
        self._pool.close()


def _jobs(job: Job, groups: Ints) -> list[Job]:
    """Jobs that a simulator cuts into just these groups."""
    if len(job.episodes) <= GROUP_LIMIT:
        return [_part(job, groups[:, 0].copy(), job.episodes)]
    return [_part(job, row[:1], range(row[1], row[1] + row[2])) for row in groups]


def _part(job: Job, agents: Ints, episodes: range) -> Job:
    """What a job holds for each agent goes with that agent."""
    critics = job.critics and job.critics._replace(weights=job.critics.weights[job.agents.searchsorted(agents)])
    return job._replace(agents=agents, episodes=episodes, critics=critics)


@contextmanager
def _playing(parcel: Parcel) -> Iterator[Callable[[list[Job]], list[Played]]]:
    with closing(open_task(parcel.unpack())) as task, closing(open_simulator(task, 1)) as simulator:
        yield lambda jobs: [played for job in jobs for played in simulator.play(job)]
