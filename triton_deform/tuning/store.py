"""Tuning tables: one JSON file for each GPU model. No fault of a file ever stops a call."""

import json
import logging
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import platformdirs
from filelock import FileLock, Timeout

from triton_deform.kernels.config import Config

FORMAT = 2  # Format 1 is the same without `untried` and a config's `points` and `registers`, so it is read as it is.
SHIPPED = Path(__file__).with_name("tables")
LOCK_SECONDS = 60

_FILE_FAULTS = (OSError, ValueError, RuntimeError)  # the last from a loop of links, or a file system without locks
_log = logging.getLogger("triton_deform")
_reported: set[Path | str] = set()


class Entry(NamedTuple):
    config: Config
    untried: tuple[Config, ...] = ()  # the candidates that an unfinished search has left for a later run


def user_table(gpu: str) -> Path | None:
    """None if it belongs in a home folder, and there is none."""
    try:
        folder = os.environ.get("TRITON_DEFORM_CACHE_DIR") or platformdirs.user_cache_dir("triton_deform")
        return Path(folder).expanduser() / _file_name(gpu)
    except RuntimeError as error:
        _report(_file_name(gpu), error)
        return None


def shipped_table(gpu: str) -> Path:
    return SHIPPED / _file_name(gpu)


def _file_name(gpu: str) -> str:
    return re.sub(r"[^a-z0-9]+", "-", gpu.lower()).strip("-") + ".json"


def read(path: Path | None) -> dict[str, Entry]:
    """The entries by key. A table that cannot be used is empty."""
    if path is None:
        return {}
    try:
        return _load(path)[1]
    except _FILE_FAULTS as error:
        _report(path, error)
        return {}


def write(path: Path | None, gpu: str, key: str, entry: Entry, **notes: Any) -> bool:
    """Add one entry, keeping those of other processes. Returns whether it was saved."""
    if path is None:
        return False
    untried = {"untried": [asdict(config) for config in entry.untried]} if entry.untried else {}
    try:
        target = path.resolve()  # A link stays a link.
        with _lock(target, ".lock"):
            table: dict[str, Any] = {"format": FORMAT, "gpu": gpu, "entries": {}} | _load(target)[0]
            table["format"], table["entries"][key] = FORMAT, {"config": asdict(entry.config), **notes, **untried}
            draft = target.with_suffix(".tmp")
            with draft.open("w", encoding="utf-8") as file:
                file.write(json.dumps(table, indent=1) + "\n")
                file.flush()
                os.fsync(file.fileno())
            if target.exists():
                shutil.copymode(target, draft)
            draft.replace(target)
    except _FILE_FAULTS as error:
        _report(path, error)
        return False
    return True


@contextmanager
def turn_to_search(path: Path | None) -> Iterator[None]:
    """Wait until no other process is searching for this table. Where no lock can be had, nothing waits."""
    with ExitStack() as stack:
        if path is not None:
            try:
                stack.enter_context(_lock(path.resolve(), ".searching"))
            except Timeout:
                raise
            except _FILE_FAULTS as error:
                _report(path, error)
        yield


def _lock(path: Path, suffix: str) -> FileLock:
    path.parent.mkdir(parents=True, exist_ok=True)
    return FileLock(path.with_suffix(suffix), timeout=LOCK_SECONDS)


def _load(path: Path) -> tuple[dict[str, Any], dict[str, Entry]]:
    try:
        table = json.loads(path.read_bytes())
        if table["format"] not in range(1, FORMAT + 1):
            raise ValueError(f"it has format {table['format']!r}, and this release reads up to {FORMAT}: upgrade")
        return table, {key: _entry(key, entry) for key, entry in table["entries"].items()}
    except FileNotFoundError:
        return {}, {}
    except (json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"it is damaged ({type(error).__name__}: {error}): mend or delete it") from None


def _entry(key: str, entry: dict[str, Any]) -> Entry:
    try:
        return Entry(Config(**entry["config"]), tuple(Config(**fields) for fields in entry.get("untried", ())))
    except ValueError as error:
        raise ValueError(f"its entry {key!r} is damaged ({error}): mend or delete it") from None


def _report(path: Path | str, error: Exception) -> None:
    if path not in _reported:
        _reported.add(path)
        _log.warning(
            "triton_deform cannot use the tuning table %s: %s. It is left as it is, and new results last only for "
            "this process. TRITON_DEFORM_CACHE_DIR chooses another folder.",
            path,
            error,
        )
