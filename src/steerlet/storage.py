"""Writes that a crash or a full disk cannot leave half done, and caches that many processes can share."""

import json
import os
import secrets
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from steerlet.errors import SteerletError, UserError, first_line

#: The file that makes a folder an export. It is written last.
MANIFEST = "steerlet.json"


def is_export(name: object) -> bool:
    """Whether `name` is an export or a run's folder on this machine."""
    if not isinstance(name, str | os.PathLike):
        return False
    return any(Path(name, place, MANIFEST).expanduser().is_file() for place in (".", "export"))


def kind_of_export(name: str) -> str | None:
    """The kind of guide in an export or a run's folder here, or None. It loads no model, and tells no damage."""
    for place in (".", "export"):
        with suppress(OSError, ValueError, KeyError, TypeError, RecursionError):
            return json.loads(Path(name, place, MANIFEST).expanduser().read_bytes())["kind"]
    return None


def local_path(name: str | os.PathLike[str], flag: str) -> Path:
    """A flag's value as a path, and no URL. `Path` would take s3://bucket/run for a folder named s3: in this one."""
    if "://" in str(name):
        raise UserError(
            f"{flag} is {name}, but must be a path on this machine. Mount that storage, or copy afterwards."
        )
    return Path(name).expanduser()


def _fsync(path: Path, mode: int) -> None:
    descriptor = os.open(path, mode)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _sync_entries(folder: Path) -> None:
    with suppress(OSError):  # Windows cannot, and nor can every filesystem.
        _fsync(folder, os.O_RDONLY)


def sync(path: Path) -> None:
    """Flush a file, or a folder and all in it, to the disk. Windows syncs only a file that is open for writing."""
    if not path.is_dir():
        _fsync(path, os.O_RDWR)
        return
    for inner in path.iterdir():
        sync(inner)
    _sync_entries(path)


@contextmanager
def exclusively(target: Path) -> Iterator[None]:
    """Keep other processes from writing `target` meanwhile. The second to come is refused."""
    lock_file = target.with_name(f".{target.name}.lock")
    lock = FileLock(lock_file, timeout=0)
    try:
        lock.acquire()
    except Timeout:
        raise UserError(f"another process is writing {target}. Give each its own --out.") from None
    except OSError as error:
        raise UserError(f"{target} cannot be written: {first_line(error)}. Give another --out.") from None
    try:
        yield
    finally:
        # While it is still held: filelock gives up a lock that it gets on a file which has been removed.
        with suppress(OSError):  # Windows refuses, and there filelock removes it.
            lock_file.unlink()
        lock.release()


@contextmanager
def replacing(target: Path, keep_old_as: Path | None = None, is_shared: bool = False) -> Iterator[Path]:
    """Yield a path to write, which then takes the place of `target` in one step.

    It lies beside the target, because a move across filesystems is a copy that a kill can cut short. Its name
    is fixed, so that the next write clears what a kill left, unless the target `is_shared`: under no lock.
    """
    name = target.name
    if is_shared:
        name += f".{secrets.token_hex(4)}"
    partial = target.with_name(f".{name}.partial")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        yield partial
        sync(partial)
        if keep_old_as and target.exists():
            target.replace(keep_old_as)
        partial.replace(target)
        _sync_entries(target.parent)
    except UserError:
        raise
    except Exception as error:
        # torch reports a full disk as a RuntimeError, with the OSError behind it.
        cause = error.__context__ if isinstance(error.__context__, OSError) else error
        raise SteerletError(
            f"could not write {target}: {first_line(cause)}. What was saved before is whole. "
            "Free some space or fix the folder's permissions, then run the same command again."
        ) from error
    finally:
        with suppress(OSError):
            if partial.is_dir():
                shutil.rmtree(partial)
            else:
                partial.unlink()


def write_text(target: Path, text: str) -> None:
    with replacing(target, is_shared=True) as partial:
        partial.write_text(text, encoding="utf-8")


def write_json(target: Path, value: object) -> None:
    write_text(target, json.dumps(value, indent=2, ensure_ascii=False) + "\n")


def cache_root() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(os.environ.get("STEERLET_CACHE") or Path(home) / "steerlet").expanduser()


def build_once(name: str, build: Callable[[Path], object], waits: bool = True) -> Path:
    """The cache's folder `name`. One process fills it with `build`, and none sees it half built.

    The others wait, or else raise `filelock.Timeout`.
    """
    folder = cache_root() / name
    if folder.is_dir():
        return folder
    partial = folder.with_name(f".{folder.name}.partial")
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_name(f".{folder.name}.lock"), timeout=-1 if waits else 0):
            if not folder.is_dir():
                shutil.rmtree(partial, ignore_errors=True)
                partial.mkdir()
                try:
                    build(partial)
                    sync(partial)
                    partial.rename(folder)
                finally:
                    shutil.rmtree(partial, ignore_errors=True)
    except Timeout:
        raise
    except OSError as error:
        raise UserError(
            f"could not build the cache {folder}: {first_line(error)}. Set STEERLET_CACHE to a folder with room."
        ) from error
    return folder
