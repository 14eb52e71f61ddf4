"""How kernels are compiled and cached, and how their results and those of BLAS are kept reproducible."""

import hashlib
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, cast

import numba
from numba.core import event
from numba.core.cpu import CPUContext
from numba.extending import overload, register_jitable
from threadpoolctl import ThreadpoolController

# Without Numba's runtime, arrays pass between functions with no reference counting; such code cannot allocate.
_OPTIONS = {"_nrt": False, "error_model": "numpy"}
# Lets sums vectorise. Unlike full fastmath it keeps NaN and infinity meaningful.
_REORDER_SUMS = {"reassoc", "contract"}
# Unless it is set, fastmath would be inherited from the caller.
INLINED = {"forceinline": True, "fastmath": False, **_OPTIONS}

# Numba compiles helpers such as `x ** 2` once per process, with the fastmath flags of their first caller, who may be
# anyone. Keeping one set of helpers per set of flags makes a kernel's bits independent of what was compiled before.
_helpers = defaultdict[frozenset[str], dict[Any, Any]](dict)
CPUContext.cached_internal_func = property(
    lambda context: _helpers[frozenset(getattr(context.fastmath, "flags", ()))], lambda context, _: None
)
_controller, _blas_lock = cache(ThreadpoolController), threading.Lock()


@cache
def _register(function: Any) -> None:
    register_jitable(**INLINED)(function)


def inlined[Function: Callable[..., Any]](function: Function) -> Function:
    """Let kernels call `function` at no cost. It stays a plain Python function."""
    _register(function)
    return function


def compiled_as(function: Callable[..., Any], implementation: Callable[..., Any]) -> None:
    """Where kernels call `function`, run `implementation`."""
    overload(function, jit_options=INLINED, strict=False)(lambda *types: implementation)


def subroutine[Function: Callable[..., Any]](function: Function) -> Function:
    """Let kernels call `function`, whose scalar sums may be reordered."""
    return cast(Function, register_jitable(fastmath=_REORDER_SUMS, **_OPTIONS)(function))


def kernel[Function: Callable[..., Any]](function: Function, source: bytes = b"") -> Function:
    """Compile `function` on its first call, to run without the GIL. `source` marks outside code that it includes."""
    # Numba names its cache files after the function and watches only the file that defines it.
    function.__qualname__ += "_" + hashlib.sha256(_compiled_sources() + source).hexdigest()[:12]
    compile_with = {"nogil": True, "fastmath": False, **_OPTIONS}
    try:
        return cast(Function, numba.njit(cache=True, **compile_with)(function))
    except RuntimeError:  # no folder that Numba could cache in is writable
        return cast(Function, numba.njit(**compile_with)(function))


@cache
def _compiled_sources() -> bytes:
    """A hash of every file of the package that a kernel could include."""
    sources = (path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py")))
    return hashlib.sha256(
        b"".join(source for source in sources if b"medianrl.engine" in source or b"numba" in source)
    ).digest()


@contextmanager
def one_thread() -> Iterator[None]:
    """Run BLAS on one thread, for reproducible bits. The limit is global, so callers take turns."""
    with _blas_lock, _controller().limit(limits=1, user_api="blas"):
        yield


@contextmanager
def compile_time() -> Iterator[list[float]]:
    """Afterwards, the list holds the seconds that went into compiling kernels and loading them."""
    seconds = list[float]()
    with event.install_timer("numba:compiler_lock", seconds.append):
        yield seconds
