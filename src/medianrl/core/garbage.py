"""The garbage collector's settings, for a process that is medianrl's own."""

import atexit
import gc
import sys
from functools import partial


def exempt_libraries() -> None:
    """Searching their objects for garbage, as they load and again at exit, would take a fifth of a short run."""
    gc.callbacks.append(partial(_freeze_after_imports, set()))
    atexit.register(gc.freeze)


def _freeze_after_imports(module_counts: set[int], phase: str, info: object) -> None:
    """A garbage collector's callback: if modules have been imported, exempt all existing objects from collection."""
    if len(sys.modules) not in module_counts:
        module_counts.add(len(sys.modules))
        gc.freeze()
