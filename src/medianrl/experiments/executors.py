"""Running trials in worker processes or on Ray. The caller keeps the results."""

from collections.abc import Callable, Generator, Sequence
from contextlib import closing, nullcontext
from functools import partial

import cloudpickle

from medianrl.core import machine
from medianrl.core.pool import Pool
from medianrl.core.worker import IN_POOL, ProcessWorker
from medianrl.experiments.results import FAILED, Outcome
from medianrl.experiments.trials import Trial, run_trial
from medianrl.transport.ray import RayPool

# Every core has a process already.
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")


def run_trials(
    trials: Sequence[Trial], workers: int | None, ray: str | None = None
) -> Generator[tuple[int, Outcome], None, None]:
    """Each trial's index and outcome, as they come. Closing the generator stops the work.

    A local process that crashes fails its own trial. On Ray, the trial first starts again on other workers.
    """
    if not trials:
        return
    new_process = partial(ProcessWorker, cloudpickle.dumps(_service), {**_ONE_THREAD, IN_POOL: "1"})
    with closing(RayPool(ray, workers, _service) if ray else Pool(new_process, workers or machine.cores())) as pool:
        yield from pool.as_completed(trials, lambda trial, error: Outcome(FAILED, cause=str(error)))


def _service() -> nullcontext[Callable[[Trial], Outcome]]:
    return nullcontext(run_trial)
