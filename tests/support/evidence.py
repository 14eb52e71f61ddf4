"""benchmarks/guarantees.py, which the tests run at a smaller size."""

import runpy
from pathlib import Path
from types import SimpleNamespace

guarantees = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "guarantees.py")))
