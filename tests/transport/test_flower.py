import io
import json
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from flwr.app import Array, ArrayRecord, ConfigRecord, Error, Message, MetricRecord, RecordDict
from flwr.serverapp.strategy import FedAvg
from flwr.supercore.inflatable.inflatable_object import get_all_nested_objects, get_object_tree
from flwr.supercore.run import Run
from flwr.supercore.task_identity import TaskIdentity
from flwr.superlink.grid.http_grid import HttpGrid
from scipy.optimize import minimize

import medianrl
from medianrl.flower import GeometricMedian
from medianrl.gradients import policy_gradient

MODEL = {"z.weight": np.zeros((2, 3), np.float32), "a.bias": np.zeros(2, np.float16), "seen": np.array(7)}
HONEST = {"loss": 0.5, "per-class": [1, 2], "num-examples": 10}


@pytest.fixture(autouse=True)
def inside_a_server_app(monkeypatch):
    for name in ("_task_id", "_run_id", "_node_id"):
        monkeypatch.setattr(TaskIdentity, name, 1)


def record(arrays):
    return ArrayRecord(
        {key: each if isinstance(each, Array) else Array(np.asarray(each)) for key, each in arrays.items()}
    )


def content(arrays, metrics=HONEST):
    return RecordDict({"arrays": record(arrays), "metrics": MetricRecord(metrics)})


def honest(count):
    rng = np.random.default_rng(0)
    weights = [np.asfortranarray(rng.normal(1, 0.1, (2, 3)), np.float32) for _ in range(count)]
    return [MODEL | {"z.weight": each, "a.bias": rng.normal(-1, 0.1, 2).astype(np.float16)} for each in weights]


def one_round(answers, silent=0, model=MODEL, kind="train", **keywords):
    strategy, grid = (
        GeometricMedian(**keywords),
        SimpleNamespace(get_node_ids=lambda: range(2, 2 + len(answers) + silent)),
    )
    asked = getattr(strategy, f"configure_{kind}")(1, record(model), ConfigRecord(), grid)
    by_node = sorted(asked, key=lambda message: message.metadata.dst_node_id)
    replies = [Message(answer, reply_to=message) for answer, message in zip(answers, by_node, strict=False)]
    return getattr(strategy, f"aggregate_{kind}")(1, iter(replies))


def flat(arrays):
    return np.concatenate(list(arrays), axis=None, dtype=float)


def claiming(shape):
    np.lib.format.write_array_header_1_0(
        stream := io.BytesIO(), {"descr": "<f4", "fortran_order": False, "shape": shape}
    )
    return Array("float32", (2, 3), "numpy.ndarray", stream.getvalue())


def test_it_takes_the_median_of_the_whole_vector_and_keeps_the_layout():
    models = honest(6)
    shuffled = [dict(reversed(each.items())) | {"seen": 7.0} for each in models]
    arrays, metrics = one_round([content(each) for each in shuffled])
    rows = np.array([flat(each.values()) for each in models])
    best = minimize(lambda point: np.linalg.norm(rows - point, axis=1).sum(), rows.mean(axis=0)).x
    np.testing.assert_allclose(flat(arrays.to_numpy_ndarrays()), best, atol=1e-3)
    assert [(key, each.numpy().shape, each.numpy().dtype) for key, each in arrays.items()] == [
        (key, each.shape, each.dtype) for key, each in MODEL.items()
    ]
    assert dict(metrics) == {"loss": 0.5, "per-class": [1, 2]}


def test_whole_numbers_are_rounded_and_stay_in_range():
    model = {"flag": np.array([True, False]), "small": np.zeros(2, np.uint8), "large": np.zeros(1, np.int64)}
    arrays, _ = one_round([content({"flag": [0.8, -1], "small": [300, 1.6], "large": [1e30]})] * 2, model=model)
    assert [each.tolist() for each in arrays.to_numpy_ndarrays()] == [[True, False], [255, 2], [2**63 - 1024]]


MALFORMED = {
    "transposed": content(MODEL | {"z.weight": np.zeros((3, 2))}),
    "extra key": content(MODEL | {"more": np.zeros(1)}),
    "missing key": content({"seen": 7}),
    "nan": content(MODEL | {"a.bias": [np.nan, 0]}),
    "infinity": content(MODEL | {"seen": np.inf}),
    "text": content(MODEL | {"a.bias": ["1", "2"]}),
    "complex": content(MODEL | {"a.bias": [1j, 2]}),
    "noise": content(MODEL | {"seen": Array("int64", (), "numpy.ndarray", b"\x93NUMPY\1\0\3\0{((")}),
    "other encoding": content(MODEL | {"seen": Array("int64", (), "torch", Array(np.array(7)).data)}),
    "cut short": content(MODEL | {"z.weight": claiming((2, 3))}),
    "a petabyte": content(MODEL | {"z.weight": claiming((2**48,))}),
    "no arrays": RecordDict(),
    "two records": RecordDict({"arrays": record(MODEL), "more": record(MODEL)}),
    "error": Error(1, "line\nbreak"),
}


@pytest.mark.parametrize("name", MALFORMED)
def test_a_malformed_reply_alone_is_dropped(name, caplog):
    answers = [content(each) for each in honest(4)]
    assert one_round([MALFORMED[name]] * 3 + answers) == one_round(answers, silent=3)
    assert (caplog.text.count("Dropped the reply"), "line\nbreak" in caplog.text) == (3, False)


@pytest.mark.parametrize("size", [-3, 1e30, 1e308])
def test_liars_move_neither_the_model_nor_the_metrics(size):
    lies = [
        {"loss": -1e308, "per-class": [1e308, 1e308], "num-examples": 10**18},
        {"loss": float("nan"), "per-class": [1], "num-examples": -1, "invented": 1},
        {"loss": [1.0, 2.0], "per-class": 10**400, "num-examples": 0},
        {},
    ]
    models = honest(5)
    answers = [content(MODEL | {"z.weight": np.full((2, 3), size)}, lie) for lie in lies]
    answers += [content(each, HONEST | {"loss": 1 + loss}) for loss, each in enumerate(models)]
    arrays, metrics = one_round(answers)
    assert np.linalg.norm(flat(arrays.to_numpy_ndarrays()) - flat(models[0].values())) < 1
    assert dict(metrics) == dict(one_round(answers, kind="evaluate")) == {"loss": 1.0, "per-class": [1, 2]}


def test_below_the_quorum_nothing_changes(caplog):
    answers = [content(each) for each in honest(3)]
    assert (one_round(answers, silent=3), one_round(answers, silent=3, kind="evaluate")) == ((None, None), None)
    assert "below the quorum of 4" in caplog.text
    assert one_round(answers, silent=3, quorum=3, tolerate=1) == one_round(answers)


@pytest.mark.parametrize(("liars", "silent"), [(3, 4), (4, 4), (4, 2), (1, 8)])
def test_a_minority_of_those_asked_wrecks_nothing_however_many_are_silent(liars, silent):
    lie = content(MODEL | {"z.weight": np.full((2, 3), 1e6)}, {"loss": 1e9, "invented": 1})
    answers = [lie] * liars + [content(each) for each in honest(10 - liars - silent)]
    arrays, metrics = one_round(answers, silent=silent, quorum=1)
    assert abs(arrays["z.weight"].numpy()).max() < 10
    assert (metrics.get("loss", 0) <= 0.5, "invented" in metrics) == (True, False)


def test_a_silent_minority_does_not_stall_training():
    rng, arrays = np.random.default_rng(0), record({"x": np.zeros(50)})
    strategy, grid = GeometricMedian(), SimpleNamespace(get_node_ids=lambda: range(2, 12))
    for round in range(1, 31):
        x, replies = arrays["x"].numpy(), []
        for asked in strategy.configure_train(round, arrays, ConfigRecord(), grid)[:6]:
            moved = x + 0.3 * (1 - x) * (1 + rng.normal(size=50))  # as much noise as signal
            replies.append(Message(content({"x": moved}, {"round": round}), reply_to=asked))
        arrays, metrics = strategy.aggregate_train(round, replies)
        assert metrics["round"] == round
    np.testing.assert_allclose(arrays["x"].numpy(), 1, atol=0.1)


def test_it_says_when_the_missing_hold_the_model_still(caplog):
    answers, model = [content({"x": row}) for row in np.eye(6)], {"x": np.zeros(6)}
    assert not one_round(answers, silent=4, model=model)[0]["x"].numpy().any()
    assert "missing replies kept the model as it was" in caplog.text
    assert one_round(answers, silent=4, model=model, tolerate=2)[0]["x"].numpy().all()


class SpoiltGrid(HttpGrid):
    """Flower's own pulling and decoding, from a store in memory. Node 2's weights are not JSON."""

    def __init__(self):
        super().__init__(token="unused")
        self._run, self.replies, self.objects = Run.create_empty(1), {}, {}
        self._client = SimpleNamespace(PullMessages=self.list, PullObject=self.give, ConfirmMessageReceived=id)

    def get_node_ids(self):
        return range(2, 7)

    def push_messages(self, messages):
        for asked in messages:
            node = asked.metadata.dst_node_id
            asked.metadata.__dict__["_message_id"] = str(node)
            answer = content(honest(5)[node - 2])
            if node == 2:
                array = answer["arrays"]["z.weight"]
                array.deflate = lambda whole=array.deflate(): whole[:-1] + b"?"  # noqa: B008
            self.replies[str(node)] = reply = Message(answer, reply_to=asked)
            self.objects |= {key: each.deflate() for key, each in get_all_nested_objects(reply).items()}
            yield str(node)

    def list(self, request):
        trees = [get_object_tree(self.replies[name]) for name in request.reply_to_message_ids.vals]
        heads = [SimpleNamespace(metadata=SimpleNamespace(message_id=tree.object_id)) for tree in trees]
        return SimpleNamespace(messages_list=heads, message_object_trees=trees)

    def give(self, request):
        return SimpleNamespace(object_found=True, object_available=True, object_content=self.objects[request.object_id])


def test_a_reply_that_flower_cannot_decode_is_dropped(caplog):
    with pytest.raises(json.JSONDecodeError):
        FedAvg().start(SpoiltGrid(), record(MODEL), num_rounds=1)
    result = GeometricMedian(fraction_evaluate=0).start(SpoiltGrid(), record(MODEL), num_rounds=1)
    assert result.arrays == one_round([content(each) for each in honest(5)[1:]], silent=1)[0]
    assert caplog.text.count("it cannot be decoded") == 1


def test_without_the_model_the_commonest_layout_counts():
    answers, asked = [content(each) for each in honest(3)], Message(RecordDict(), dst_node_id=2, message_type="train")
    replies = [Message(each, reply_to=asked) for each in [MALFORMED["transposed"], RecordDict(), *answers]]
    assert GeometricMedian().aggregate_train(1, replies) == one_round(answers)


def test_policy_gradient_is_the_step_of_algorithm_1():
    layers = {"layer0.weight": np.random.default_rng(0).normal(size=(4, 2)), "layer0.bias": np.zeros(2)}
    gradient, mean_return = policy_gradient(layers, preset="algorithm-1", seed=3)
    run = medianrl.train(preset="algorithm-1", init=layers, agents=1, rounds=1, seed=3, step_size=0.5, max_kl=0)
    np.testing.assert_allclose(flat(layers[name] + 0.5 * gradient[name] for name in layers), run.params)
    assert mean_return == run.metrics["return"][0]


@pytest.mark.slow
@pytest.mark.xdist_group("ray")
def test_the_example_trains_cartpole_in_flowers_simulation(offline_home):
    code = f"""
import sys
sys.path.append({str(Path(__file__).parents[2] / "examples/flower")!r})
from cartpole_app import client, server
from flwr.simulation import run_simulation
small = {{"num_cpus": 1, "object_store_memory": 80_000_000, "address": "local"}}
run_simulation(server, client, 5, backend_config={{"client_resources": {{"num_cpus": 1}}, "init_args": small}})
"""
    done = subprocess.run([sys.executable, "-c", code], cwd=offline_home, capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stderr
    assert int(re.search(r"final return: (\d+)", done.stdout)[1]) >= 450
    assert done.stderr.count("it holds a NaN") == 20
