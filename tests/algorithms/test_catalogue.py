"""The options name the algorithms without importing them, so that `--help` is quick. The two must agree."""

import ast
from pathlib import Path

import medianrl
from medianrl.algorithms.catalogue import ALGORITHMS
from medianrl.options.commands import SERVED_ALGORITHMS
from medianrl.options.schema import Options


def test_the_options_list_every_algorithm():
    assert Options.choices("algorithm") == tuple(ALGORITHMS)
    assert tuple(name for name, kind in ALGORITHMS.items() if kind.can_serve) == SERVED_ALGORITHMS
    assert {name for kind in ALGORITHMS.values() for name in kind.own_options} <= Options.model_fields.keys()


def test_no_code_tests_an_algorithms_name():
    for path in Path(medianrl.__file__).parent.rglob("*.py"):
        tests = [node for node in ast.walk(ast.parse(path.read_bytes())) if isinstance(node, ast.Compare | ast.Match)]
        compared = {node.value for test in tests for node in ast.walk(test) if isinstance(node, ast.Constant)}
        assert not compared & ALGORITHMS.keys(), path
