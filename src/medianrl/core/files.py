"""Reading and writing files so that nothing stored is overwritten or left half done."""

import csv
import errno
import io
import os
import secrets
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from safetensors import SafetensorError

from medianrl.core.errors import InputError
from medianrl.core.signals import uninterrupted

if TYPE_CHECKING:
    from matplotlib.figure import Figure

DRAFT, LOCK = ".part", ".lock"
_NO_FLOCK = (errno.ENOLCK, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOSYS, errno.EINVAL)
_REPLACE_TRIES, _REPLACE_PAUSE = 30, 0.1
_READ_ERRORS = (OSError, SafetensorError, ValueError, TypeError, LookupError, AttributeError, OverflowError, csv.Error)


def new_folder_name(stem: str) -> Path:
    return Path("runs") / f"{stem}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"


@contextmanager
def claiming(folder: Path) -> Iterator[Path]:
    """Make the folder if need be. Yields a path that stays right if a user's code changes the working folder."""
    try:
        if folder.expanduser().is_file():
            raise InputError(f"out: {folder} is a file, not a folder")
        folder.expanduser().mkdir(parents=True, exist_ok=True)
        yield folder.expanduser().absolute()
    except OSError as error:
        raise InputError(f"out: cannot write to {folder}: {error.strerror}") from None


def not_empty(folder: Path) -> InputError:
    return InputError(f"out: {folder} already exists and is not empty; choose a new folder")


def claim_folder(folder: Path, name: str, text: str) -> Path:
    """Take a new or empty folder by creating the file `name` in it. Of two racing processes, one fails."""
    with claiming(folder) as path:
        if any(path.iterdir()):
            raise not_empty(folder)
        with (path / name).open("x", encoding="utf-8") as stream:
            stream.write(text)
    return path


@contextmanager
def locking(folder: Path, what: str, wait: float = 0) -> Iterator[None]:
    """Lock a folder against other writers, waiting up to `wait` seconds. `what` names it in errors, as in "run".

    The system frees the lock of a killed process. Where it has no locks, the file itself is the lock, and may stay.
    """
    from filelock import FileLock, SoftFileLock, Timeout  # slow to import

    path = folder.absolute() / LOCK
    if path.is_symlink():
        raise InputError(f"{folder / LOCK}: is a symbolic link; delete it")
    lock: Any = FileLock(path, timeout=wait)
    try:
        try:
            with uninterrupted(), warnings.catch_warnings():
                warnings.filterwarnings("ignore", "flock not supported")
                lock.acquire()
        except (OSError, NotImplementedError) as error:  # filelock falls back for ENOSYS alone, and only of late
            if isinstance(error, OSError) and error.errno not in _NO_FLOCK:
                raise
            with suppress(FileNotFoundError):
                if not path.stat().st_size:  # left by the attempt above; a soft lock names its owner
                    path.unlink()
            lock = SoftFileLock(path, timeout=wait)
            lock.acquire()
        yield
    except Timeout:
        if lock.is_locked:  # some other lock, of the caller's
            raise
        raise InputError(f"{folder}: another process is writing this {what}; if none is, delete {path}") from None
    finally:
        with uninterrupted():
            lock.release()


@contextmanager
def replacing(path: Path, mode: str = "wb", **settings: Any) -> Iterator[IO[Any]]:
    """Replace a file atomically: readers see the old content or the new, even after a power cut."""
    draft = path.with_name(path.name + DRAFT)
    try:
        draft.unlink(missing_ok=True)  # it could be a link to a file elsewhere
        with draft.open(mode, **settings) as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        for _ in range(_REPLACE_TRIES):
            with suppress(PermissionError):  # Windows refuses while a reader has the file open
                draft.replace(path)
                return
            time.sleep(_REPLACE_PAUSE)
        raise PermissionError(errno.EACCES, f"another program may be holding {path.name} open")
    finally:
        draft.unlink(missing_ok=True)


def write_whole(path: Path, content: bytes) -> None:
    with replacing(path) as stream:
        stream.write(content)


def write_new(option: str, path: str | os.PathLike[str], content: bytes, overwrite: bool) -> Path:
    """Write a file that the user named in `option`. An existing one is kept unless `overwrite` is set."""
    target = free_name(option, path, overwrite)
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        write_whole(target, content)
    except OSError as error:
        raise InputError(f"{option}: cannot write {path}: {error.strerror}") from None
    return target


def free_name(option: str, path: str | os.PathLike[str], overwrite: bool) -> Path:
    """The expanded path, if `write_new` may write there."""
    target = Path(path).expanduser()
    if target.is_dir() or (target.exists() and not overwrite):
        raise InputError(f"{option}: {path} exists already; choose another name, or ask to overwrite it")
    return target


def write_png(path: Path, figure: Figure) -> None:
    image = io.BytesIO()
    figure.savefig(image, format="png")
    write_whole(path, image.getvalue())


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn whatever is wrong with a stored file into a one-line InputError that names it."""
    try:
        yield
    except FileNotFoundError:
        raise InputError(f"{path}: missing") from None
    except (*_READ_ERRORS, RecursionError) as error:
        raise InputError(f"{path}: cannot be read: {(str(error) or 'damaged').splitlines()[0]}") from None


def read_text(path: Path, most_bytes: int) -> str:
    try:
        if path.stat().st_size <= most_bytes:
            return path.read_text("utf-8-sig")
        cause = f"longer than {most_bytes:,} bytes"
    except OSError as error:
        cause = f"cannot be read: {error.strerror}"
    except UnicodeDecodeError:
        cause = "not UTF-8 text; save it as UTF-8"
    raise InputError(f"{path}: {cause}")
