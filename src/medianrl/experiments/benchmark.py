"""The standard benchmark: the sweep in benchmark.toml, with the user's rules as further methods."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from medianrl.experiments.design import Design, as_label, read_design
from medianrl.experiments.results import Sweep
from medianrl.experiments.sweep import run_sweep
from medianrl.storage.options_file import read_toml

FILE = Path(__file__).with_name("benchmark.toml")


def benchmark_design(rules: Sequence[Any], options: Mapping[str, Any]) -> Design:
    methods = read_toml(FILE)["grid"]["method"]
    for rule in rules:
        own = dict(rule) if isinstance(rule, Mapping) else {"aggregator": rule}
        name = str(as_label(own.get("label", rule)))[:90]
        methods.append(own | {"label": name + " (yours)" * any(name == each["label"] for each in methods)})
    return read_design(FILE, {**options, "grid": {"method": methods}})


def benchmark(*rules: Any, **options: Any) -> Sweep:
    """Each of `rules` is an `aggregator`, or a method: a dict of options with a `label`. The options are a sweep's."""
    design = benchmark_design(rules, options)
    return run_sweep(design, "benchmark", design.asked.out)
