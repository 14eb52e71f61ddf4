import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from medianrl.core.packing import pack, unpack

NUMBERS = [st.floats(), st.floats(width=32), st.sampled_from([-0.3, 0.3]), st.sampled_from([0, -0.3, 0.3])]


@given(st.one_of(arrays(float, st.integers(1, 300), elements=each, fill=st.just(0.0)) for each in NUMBERS))
def test_a_vector_comes_back_exactly(vector):
    packed = pack(vector)
    assert len(packed) <= 8 * len(vector) + 1
    np.testing.assert_array_equal(unpack(packed, len(vector)), vector)


def test_sparse_and_coarse_vectors_are_short():
    dense = np.random.default_rng(0).normal(size=8000)
    tenth, few = (np.where(np.arange(8000) % step, 0, dense.astype(np.float32)).astype(float) for step in (10, 1000))
    assert [len(pack(each)) for each in (dense, np.sign(dense), tenth, few)] == [64_001, 1009, 4201, 69]


@given(st.integers(0, 9), st.binary(max_size=30), st.integers(1, 9))
def test_any_bytes_give_a_vector_or_are_refused(form, body, size):
    try:
        assert unpack(bytes([form]) + body, size).shape == (size,)
    except ValueError:
        with pytest.raises(ValueError, match=r"form|length|dtype"):
            unpack(bytes([form]) + body, size)
