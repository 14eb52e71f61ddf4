"""The scheduler that hands items of work to workers, for agents' episodes and for the runs of a sweep."""

import queue
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor
from contextlib import closing, suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

from medianrl.core.worker import Worker, WorkerError, WorkerLost

type OnFailure[Item, Result] = Callable[[Item, WorkerError], Result]
"""Gives the result of an item that failed, or raises. It runs in the calling thread."""

ITEMS_PER_WORKER = 8
"""How many items may be waiting, running or finished but not yet taken, for each worker."""
# Work that is over by then is not worth starting processes for.
_START_DELAY_SECONDS = 0.3
# The results that `shared_out` holds per thread. The threads wait for each other after so many.
_BATCH = 32


class LocalWorker(NamedTuple):
    """The calling thread as a worker. It does the work until another worker is up."""

    apply: Callable[[Any], Any]
    close: Callable[[], None]
    warn: Callable[[Exception], None]
    """Gets the first error of a worker that cannot start."""


@dataclass
class _Work:
    index: int
    item: Any
    finished: queue.SimpleQueue[_Work]
    home: Worker | None = None
    """While that worker is up, no other takes this."""
    attempts: int = 0
    result: Any = None
    error: BaseException | None = None

    def outcome(self, on_failure: OnFailure[Any, Any]) -> Any:
        if isinstance(self.error, WorkerError):
            return on_failure(self.item, self.error)
        if self.error:
            raise self.error
        return self.result


class _Waiting:
    """A queue from which each worker takes the first work that is not another's."""

    def __init__(self) -> None:
        self._items, self._changed = deque[_Work | None](), threading.Condition()

    def put(self, work: _Work | None) -> None:
        with self._changed:
            self._items.append(work)
            self.wake()

    def wake(self) -> None:
        with self._changed:
            self._changed.notify_all()

    def take(self, worker: Worker | None) -> _Work | None:
        """A worker waits for work. The calling thread, which is None, does not."""
        with self._changed:
            while True:
                for index, work in enumerate(self._items):
                    if not (work and work.home and work.home is not worker and work.home.is_up):
                        del self._items[index]
                        return work
                if worker is None:
                    raise queue.Empty
                self._changed.wait()


class Pool:
    """Up to `size` workers, which start when there is work for them. A thread for each feeds it from one queue.

    A lost worker is replaced, and its item fails once `attempts` workers have died on it. A worker that cannot start
    fails an item with that error, and tries again. With `local`, one that has never been up is left out instead.
    """

    def __init__(
        self, new_worker: Callable[[], Worker], size: int, attempts: int = 1, local: LocalWorker | None = None
    ) -> None:
        self._new_worker, self.size, self._attempts, self._local = new_worker, size, attempts, local
        self.workers: list[Worker] = []
        self._threads: list[threading.Thread] = []
        self._waiting = _Waiting()
        self._closed, self._any_started, self._warned = threading.Event(), threading.Event(), threading.Lock()

    def map[Item, Result](
        self, items: Iterable[Item], on_failure: OnFailure[Item, Result], pinned: bool = False
    ) -> Iterator[Result]:
        """The items' results, in order. `pinned` deals the items out in turn, so that each call's go the same way."""
        return (result for _, result in self._results(items, on_failure, True, pinned))

    def as_completed[Item, Result](
        self, items: Iterable[Item], on_failure: OnFailure[Item, Result]
    ) -> Iterator[tuple[int, Result]]:
        """Each item's index and result, as they come."""
        return self._results(items, on_failure, False, False)

    def _results(
        self, items: Iterable[Any], on_failure: OnFailure[Any, Any], ordered: bool, pinned: bool
    ) -> Iterator[Any]:
        source, finished, held = enumerate(items), queue.SimpleQueue[_Work](), dict[int, _Work]()
        submitted = taken = 0
        homes = [worker for worker in self.workers if pinned and worker.is_up]
        while True:
            for index, item in islice(source, ITEMS_PER_WORKER * max(self.size, 1) - (submitted - taken)):
                self._waiting.put(_Work(index, item, finished, homes[index % len(homes)] if homes else None))
                submitted += 1
            if taken == submitted:
                return
            self._grow(submitted - taken - len(held))
            if taken in held:
                work, taken = held.pop(taken), taken + 1
                yield work.index, work.outcome(on_failure)
            else:
                self._work_locally(finished)
                with suppress(queue.Empty):  # `size` may have grown meanwhile
                    work = finished.get(timeout=1)
                    held[work.index if ordered else taken] = work

    def _grow(self, unfinished: int) -> None:
        if self._local and unfinished == 1:  # the calling thread would only wait
            return
        while len(self.workers) < min(self.size, unfinished):
            self.workers.append(worker := self._new_worker())
            self._threads.append(threading.Thread(target=self._feed, args=[worker], name="medianrl-pool", daemon=True))
            self._threads[-1].start()

    def _work_locally(self, finished: queue.SimpleQueue[_Work]) -> None:
        """Work in the calling thread, until there is a result or a worker is up."""
        if self._local and self._any_started.is_set():  # working here would hold the GIL, and starve the workers
            self._local.close()
        with suppress(queue.Empty):
            while self._local and finished.empty() and not self._any_started.is_set():
                if work := self._waiting.take(None):
                    work.result = self._local.apply(work.item)
                    work.finished.put(work)

    def _feed(self, worker: Worker) -> None:
        with closing(worker):
            if self._local and not self._take_over(worker, self._local):
                return
            while not self._closed.is_set():
                error = _start(worker)  # with no item in hand, since a cluster may never have room for it
                if not (work := self._waiting.take(worker)) or self._closed.is_set():
                    return
                work.error = error or self._attempt(worker, work)
                if not worker.is_up:  # its other work is now anyone's
                    self._waiting.wake()
                if not error and isinstance(work.error, WorkerLost) and work.attempts < self._attempts:
                    self._waiting.put(work)
                else:
                    work.finished.put(work)

    def _take_over(self, worker: Worker, local: LocalWorker) -> bool:
        """Start a worker in place of the calling thread, and say whether it is up."""
        if self._closed.wait(_START_DELAY_SECONDS):
            return False
        if not (error := _start(worker)):
            self._any_started.set()
        elif not self._closed.is_set() and self._warned.acquire(blocking=False):
            local.warn(error)
        return worker.is_up

    def _attempt(self, worker: Worker, work: _Work) -> BaseException | None:
        try:
            if work.attempts:  # this worker may have gone with the same node, which must not use up an attempt
                worker.request("ping")
            work.attempts += 1
            work.result = worker.request("apply", work.item)
        except WorkerLost as error:
            return WorkerLost(f"its {worker.kind} died {work.attempts} times: {error}") if work.attempts > 1 else error
        except BaseException as error:
            return error
        return None

    def close(self) -> None:
        """Stop all work, and wait for the workers to end."""
        self._closed.set()
        for worker in self.workers:
            self._waiting.put(None)
            worker.interrupt()
        if self._local:
            self._local.close()
        for thread in filter(threading.Thread.is_alive, self._threads):
            thread.join()


def _start(worker: Worker) -> Exception | None:
    try:
        if not worker.is_up:
            worker.start()
    except Exception as error:
        return error
    return None


def shared_out[Item, Result](
    work: Callable[[Item], Result], items: Iterable[Item], pool: Executor, helpers: int
) -> Iterator[Result]:
    """A parallel `map` for short work that frees the GIL, by this thread and `helpers` of the pool's threads.

    Unlike in Pool, no item waits for a thread to wake, which could take as long as the work.
    """
    source = iter(items)
    while batch := list(islice(source, _BATCH * (helpers + 1))):
        yield from _share_batch(work, batch, pool, helpers)


def _share_batch[Item, Result](
    work: Callable[[Item], Result], batch: list[Item], pool: Executor, helpers: int
) -> list[Result]:
    waiting, results = enumerate(batch), {}

    def take_turns() -> None:
        try:
            for index, item in waiting:
                results[index] = work(item)
        finally:  # after an error or an interrupt, the others start nothing more
            deque(waiting, 0)

    futures = [pool.submit(take_turns) for _ in range(min(helpers, len(batch) - 1))]
    take_turns()
    for future in futures:
        if not future.cancel():
            future.result()
    return [results[index] for index in range(len(batch))]
