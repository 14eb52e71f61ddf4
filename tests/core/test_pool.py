import os
import threading
from contextlib import closing, contextmanager, nullcontext
from functools import partial
from itertools import count

import cloudpickle
import pytest
from processes import children

from medianrl.core import pool as pools
from medianrl.core.errors import InputError
from medianrl.core.pool import ITEMS_PER_WORKER, LocalWorker, Pool
from medianrl.core.worker import ProcessWorker, Responder, Worker, WorkerLost


class InThread(Worker):
    """A worker without a process. It is lost whenever `dies` says so of a request."""

    def __init__(self, function, dies=lambda worker, method, arguments: False):
        super().__init__(b"")
        self.function, self.dies = function, dies

    def request(self, method, *arguments):
        if self.dies(self, method, arguments):
            self.is_up = False
            raise WorkerLost("gone")
        return self.function(*arguments) if method == "apply" else None

    _exchange = interrupt = close = lambda self: None


def message(item, error):
    return str(error)


def processes(service, size, **options):
    return closing(Pool(partial(ProcessWorker, cloudpickle.dumps(service)), size, **options))


def test_results_come_in_order_or_as_they_finish():
    second_done = threading.Event()

    def slow_first(item):
        assert item or second_done.wait(60)
        if item == 2:  # the worker that did item 1 has handed it in
            second_done.set()
        return -item

    with closing(Pool(partial(InThread, slow_first), 2)) as pool:
        assert list(pool.map(range(50), message)) == [-item for item in range(50)]
        second_done.clear()
        found = list(pool.as_completed(range(50), message))
    assert (found[0], sorted(found)) == ((1, -1), [(item, -item) for item in range(50)])


def test_workers_start_only_for_work_and_few_items_are_in_flight():
    items = count()
    with closing(Pool(partial(InThread, abs), 3)) as pool:
        assert (list(pool.map([], message)), pool.workers) == ([], [])
        assert (list(pool.map([-1, -2], message)), len(pool.workers)) == ([1, 2], 2)
        assert (next(pool.map(items, message)), len(pool.workers)) == (0, 3)
        assert next(items) == 3 * ITEMS_PER_WORKER
        assert list(pool.map([-7], message)) == [7]  # not a result of the map that was abandoned


def test_an_item_fails_once_enough_workers_have_died_on_it():
    with closing(Pool(partial(InThread, abs, lambda worker, method, items: items == (-2,)), 2, attempts=3)) as pool:
        assert list(pool.map([-1, -2, -3], message)) == [1, "its worker died 3 times: gone", 3]


def test_workers_that_died_together_use_up_one_attempt():
    dead, all_up = set(), threading.Barrier(5)

    def dies(worker, method, arguments):
        if arguments == (0,):
            all_up.wait(60)
        was_dead = worker in dead
        dead.discard(worker)
        return was_dead

    with closing(Pool(partial(InThread, abs, dies), 5, attempts=2)) as pool:
        list(pool.map([0] * 5, message))
        dead.update(pool.workers)
        assert list(pool.map([-1], message)) == [1]


def test_the_calling_thread_works_if_no_worker_can_start(monkeypatch):
    monkeypatch.setattr(pools, "_START_DELAY_SECONDS", 0)
    warned, errors = threading.Event(), []
    local = LocalWorker(lambda item: warned.wait(60) and item, bool, lambda error: (errors.append(error), warned.set()))
    with closing(Pool(partial(InThread, abs, lambda *_: True), 3, local=local)) as pool:
        assert (list(pool.map([-1, -2, -3], message)), len(errors)) == ([-1, -2, -3], 1)


def test_a_worker_that_cannot_start_fails_items():
    with processes(lambda: 1 / 0, 1) as pool:
        assert list(pool.map(range(2), message)) == ["ZeroDivisionError: division by zero"] * 2


def test_a_crash_or_an_error_fails_only_its_own_item(tmp_path):
    @contextmanager
    def service():
        try:
            yield lambda function: function()
        finally:
            (tmp_path / str(os.getpid())).touch()

    lock = threading.Lock()
    with processes(service, 1) as pool:
        first, crash, error, unsent, last = pool.map(
            [os.getpid, lambda: os._exit(7), lambda: 1 / 0, lambda: lock, os.getpid], message
        )
    assert (crash, error) == ("its process ended with status 7", "ZeroDivisionError: division by zero")
    assert unsent.startswith("TypeError: cannot pickle")
    assert (first != last, [file.name for file in tmp_path.iterdir()]) == (True, [str(last)])
    assert not children()


def test_bad_input_keeps_its_message():
    def refuse(item):
        raise InputError("env: no")

    with closing(Responder()) as responder:
        responder.open(cloudpickle.dumps(partial(nullcontext, refuse)))
        worker = ProcessWorker(b"")
        worker._exchange = responder.respond
        with pytest.raises(RuntimeError, match="InputError: env: no") as failure:
            worker.request("apply", 1)
    assert failure.value.refusal == "env: no"
