import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from medianrl.aggregators.audit import Look
from medianrl.aggregators.rules import RULES, STEPS
from medianrl.aggregators.span import span_coordinates
from medianrl.algorithms.defence import Admitted, build_defence
from medianrl.options.schema import Options


def long_rows(seed, far):
    rng = np.random.default_rng(seed)
    rows = rng.normal(size=1100) + rng.normal(size=(9, 1100))
    rows[6:], rows[0] = -far * rows[:6].mean(axis=0), rows[0] * (seed % 2)
    return rows


@given(st.integers(0, 1000), st.sampled_from([1e-40, 0.5, 1e9, 1e90]))
def test_short_rows_have_the_same_angles_and_copies(seed, far):
    short = span_coordinates(rows := long_rows(seed, far), 0)
    lengths = np.linalg.norm(rows, axis=1)
    assert (abs(short @ short.T - rows @ rows.T) <= 1e-13 * np.outer(lengths, lengths)).all()
    assert (short[7] == short[8]).all()


CASES = [{}, *({"aggregator": name} for name in RULES), *({"pre_aggregation": name} for name in STEPS)]


@pytest.mark.parametrize("far", [0.5, 1e12, 1e200])
@pytest.mark.parametrize("case", [case for case in CASES if case != {"aggregator": "fltrust"}], ids=str)
def test_a_rule_gives_the_same_in_the_span(case, far):
    defence, rows = build_defence(Options(agents=9, audit=not case, **case), 9), long_rows(1, far)
    reports = Admitted(np.arange(9), {"gradient": rows, "mean_return": np.zeros(9)}, {})
    direct = defence.aggregate(rows, reports.agents, 1, {})[0].vector
    np.testing.assert_allclose(defence.judge(reports, 1, {}, Look())[0].vector, direct, atol=1e-7 * abs(direct).max())
