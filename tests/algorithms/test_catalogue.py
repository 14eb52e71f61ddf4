"""What an algorithm must be listed in, and what a new one gets."""

import ast
from pathlib import Path

import pytest

import medianrl
from medianrl.algorithms.catalogue import ALGORITHMS
from medianrl.algorithms.fedreinforce import FedReinforce
from medianrl.options.commands import SERVED_ALGORITHMS
from medianrl.options.schema import ALGORITHM_NAMES, Options


def test_the_options_list_every_algorithm():
    assert tuple(ALGORITHMS) == ALGORITHM_NAMES
    assert tuple(name for name, kind in ALGORITHMS.items() if kind.can_serve) == SERVED_ALGORITHMS
    assert {name for kind in ALGORITHMS.values() for name in kind.own_options} <= Options.model_fields.keys()


def test_no_code_tests_an_algorithms_name():
    for path in Path(medianrl.__file__).parent.rglob("*.py"):
        tests = [node for node in ast.walk(ast.parse(path.read_bytes())) if isinstance(node, ast.Compare | ast.Match)]
        compared = {node.value for test in tests for node in ast.walk(test) if isinstance(node, ast.Constant)}
        assert not compared & ALGORITHMS.keys(), path


def test_an_algorithm_that_does_not_scale_is_not_said_to(monkeypatch):
    monkeypatch.setattr(FedReinforce, "scales_observations", False)
    options = medianrl.train(rounds=1).options
    assert (options.scale_observations, options.observation_clip) == (False, None)
    with pytest.raises(medianrl.InputError, match="scale_observations: needs the algorithm"):
        medianrl.train(scale_observations=True)
