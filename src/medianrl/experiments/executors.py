"""Where trials run. An executor only computes: the caller keeps the results."""

import queue
import threading
from collections.abc import Generator, Sequence
from contextlib import closing, nullcontext

import cloudpickle

from medianrl.core.errors import cause
from medianrl.core.pool import IN_POOL, CallFailed, Process
from medianrl.experiments.results import FAILED, Outcome
from medianrl.experiments.trials import Trial, run_trial
from medianrl.transport.ray import Lost, RayPool

Finished = Generator[tuple[int, Outcome], None, None]
"""Each trial's index and outcome, in any order. Closing it stops the work."""

# Every core has a process already.
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")


def in_processes(trials: Sequence[Trial], workers: int) -> Finished:
    """A process that crashes fails its own trial and is replaced."""
    waiting, taking, stopping = enumerate(trials), threading.Lock(), threading.Event()
    finished = queue.SimpleQueue[tuple[int, Outcome]]()

    def take() -> tuple[int, Trial] | None:
        with taking:
            return None if stopping.is_set() else next(waiting, None)

    def feed(process: Process) -> None:
        with closing(process):
            for index, trial in iter(take, None):
                finished.put((index, _attempt(process, trial)))

    processes = [Process({**_ONE_THREAD, IN_POOL: "1"}) for _ in range(min(workers, len(trials)))]
    threads = [threading.Thread(target=feed, args=(each,), name="medianrl-sweep", daemon=True) for each in processes]
    try:
        for thread in threads:
            thread.start()
        for _ in trials:
            yield finished.get()
    finally:
        stopping.set()
        for process in processes:
            process.interrupt()
        for thread in filter(threading.Thread.is_alive, threads):
            thread.join()


def on_ray(trials: Sequence[Trial], address: str, workers: int | None) -> Finished:
    """A trial whose worker is lost starts again on another."""
    if trials:
        with closing(RayPool(address, workers, lambda: nullcontext(_run_pickled))) as pool:
            for index, answer in pool.answers(map(cloudpickle.dumps, trials)):
                yield index, Outcome(FAILED, cause=answer.cause) if isinstance(answer, Lost) else answer


def _run_pickled(trial: bytes) -> Outcome:
    """One that needs a module which the node lacks fails alone."""
    try:
        return run_trial(cloudpickle.loads(trial))
    except Exception as error:
        return Outcome(FAILED, cause=cause(error))


def _attempt(process: Process, trial: Trial) -> Outcome:
    try:
        return process.call(run_trial, trial)
    except Exception as error:
        return Outcome(FAILED, cause=str(error) if isinstance(error, CallFailed | ChildProcessError) else cause(error))
