"""The geometric median beside hdmedians, and the other rules beside ByzFL's NumPy versions."""

import sys
from functools import partial
from importlib import import_module, util
from types import ModuleType
from unittest.mock import Mock

import hdmedians
import numpy as np
from timings.measuring import cores, row, seconds, table

import medianrl
from medianrl.aggregators.rule import Context
from medianrl.aggregators.rules import STEPS, build_rule

# Ours, ByzFL's class, and its arguments for f liars.
PAIRS = [
    ("mean", "Average", lambda f: ()),
    ("coordinate-median", "Median", lambda f: ()),
    ("trimmed-mean", "TrMean", lambda f: (f,)),
    ("mean-around-median", "Meamed", lambda f: (f,)),
    ("krum", "Krum", lambda f: (f,)),
    ("multi-krum", "MultiKrum", lambda f: (f,)),
    ("centred-clipping(radius=100, iterations=1)", "CenteredClipping", lambda f: ()),
    ("minimum-diameter", "MDA", lambda f: (f,)),
    ("spectral-filter", "CAF", lambda f: (f,)),
    ("nearest-neighbour-mixing", "NNM", lambda f: (f,)),
    ("bucketing", "Bucketing", lambda f: (2,)),
    ("adaptive-clipping", "ARC", lambda f: (f,)),
]


def reports(count, size, dtype=np.float64):
    """Of the rows, 30% are outliers."""
    rows = np.random.default_rng(size).normal(size=(count, size))
    rows[: 3 * count // 10] += 10
    return rows.astype(dtype)


def byzfl_aggregators():
    """Without the package's start-up code and PyTorch, which its NumPy versions never call."""
    package = ModuleType("byzfl")
    package.__path__ = util.find_spec("byzfl").submodule_search_locations
    torch = Mock(Tensor=type("Tensor", (), {}))
    sys.modules.update({"byzfl": package, "torch": torch, "torch.linalg": torch.linalg})
    peers = import_module("byzfl.aggregators")
    del sys.modules["torch"], sys.modules["torch.linalg"]
    return peers


def peer_seconds(rule, rows):
    """ByzFL's clipping overwrites its input, so that is restored before each call, outside the time."""
    given = rows.copy()
    rule(given)
    if np.array_equal(given, rows):
        return seconds(partial(rule, given), repeats=3)
    restore = partial(np.copyto, given, rows)
    return seconds(lambda: (restore(), rule(given))) - seconds(restore)


@cores(1)
def run(arguments):
    table("The geometric median, in ms", "rows", "type", "medianrl", "hdmedians", "ratio")
    for count, size in [(10, 10), (10, 400), (100, 10_000), (1000, 10_000), (30, 1_000_000)]:
        for dtype in (np.float32, np.float64):
            rows = reports(count, size, dtype)
            ours = seconds(partial(medianrl.geometric_median, rows))
            # It gets the layout that suits it better.
            layouts = partial(hdmedians.geomedian, rows, axis=0), partial(hdmedians.geomedian, rows.T.copy())
            theirs = min(seconds(call, repeats=1 if rows.size > 1e6 else 3) for call in layouts)
            row(f"{count:,} x {size:,}", dtype.__name__, 1e3 * ours, 1e3 * theirs, theirs / ours)

    peers = byzfl_aggregators()
    table("Other rules: ms, and times as fast as ByzFL", "rule", "10 x 400", "ratio", "100 x 10,000", "ratio")
    for name, peer, given in PAIRS:
        cells = []
        for count, size in [(10, 400), (100, 10_000)]:
            rows, liars = reports(count, size), 1 if peer == "MDA" and count > 10 else 3 * count // 10
            context = Context(np.arange(count), 1, liars)
            call = partial(STEPS[name]() if name in STEPS else build_rule(name), rows, context, {})
            ours, theirs = seconds(call), peer_seconds(getattr(peers, peer)(*given(liars)), rows)
            cells += [1e3 * ours, theirs / ours]
        row(name.partition("(")[0], *cells)
