"""The wire and admission carry whatever arrays an algorithm declares."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from medianrl.algorithms.defence import admit
from medianrl.core.messages import Request
from medianrl.transport.grpc import wire

SHAPES = st.lists(st.integers(1, 4), max_size=3).map(tuple)
FIELDS = st.dictionaries(st.sampled_from(["delta", "hessian", "kl", "value"]), SHAPES, min_size=1)


@given(FIELDS, st.integers(0, 100))
def test_declared_arrays_arrive_whole(fields, seed):
    rng = np.random.default_rng(seed)
    sent = {"round": 3} | {name: rng.normal(size=shape)[()] for name, shape in fields.items()}
    body = wire.encode_report(sent, fields, steps=9)
    assert len(body) <= wire.longest_answer(wire.count_numbers(fields))
    received, steps = wire.decode_report(body, fields)
    admitted = admit({0: received}, Request(3, None, None, range(1), fields), 1)
    assert (steps, admitted.dropped) == (9, {})
    np.testing.assert_equal(admitted.values, {name: np.array([sent[name]]) for name in fields})


@given(FIELDS)
def test_a_report_of_another_size_is_not_read(fields):
    body = wire.encode_report({"round": 1} | {name: np.zeros(shape) for name, shape in fields.items()}, fields)
    assert wire.decode_report(body[:-8], fields) == wire.decode_report(body + bytes(8), fields) == (None, 0)
