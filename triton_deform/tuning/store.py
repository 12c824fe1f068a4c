"""Tuning tables: one JSON file for each GPU model. No fault of a file ever stops a call."""

import json
import logging
import os
import re
from dataclasses import asdict
from pathlib import Path
from typing import Any

import platformdirs
from filelock import FileLock

from triton_deform.kernels.config import Config

FORMAT = 1
SHIPPED = Path(__file__).with_name("tables")

_log = logging.getLogger("triton_deform")
_reported: set[Path] = set()


def user_table(gpu: str) -> Path:
    folder = os.environ.get("TRITON_DEFORM_CACHE_DIR") or platformdirs.user_cache_dir("triton_deform")
    return Path(folder).expanduser() / _file_name(gpu)


def shipped_table(gpu: str) -> Path:
    return SHIPPED / _file_name(gpu)


def _file_name(gpu: str) -> str:
    return re.sub(r"[^a-z0-9]+", "-", gpu.lower()).strip("-") + ".json"


def read(path: Path) -> dict[str, Config]:
    """The configs by key. A table that cannot be used is empty."""
    try:
        return _load(path)[1]
    except (OSError, ValueError) as error:
        _report(path, error)
        return {}


def write(path: Path, gpu: str, key: str, config: Config, **notes: Any) -> bool:
    """Add one entry, keeping those of other processes. Returns whether it was saved."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock"), timeout=60):
            table: dict[str, Any] = {"format": FORMAT, "gpu": gpu, "entries": {}} | _load(path)[0]
            table["entries"][key] = {"config": asdict(config), **notes}
            draft = path.with_suffix(".tmp")
            with draft.open("w", encoding="utf-8") as file:
                file.write(json.dumps(table, indent=1) + "\n")
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
    except (OSError, ValueError, NotImplementedError) as error:  # the last from a file system without locks
        _report(path, error)
        return False
    return True


def _load(path: Path) -> tuple[dict[str, Any], dict[str, Config]]:
    try:
        table = json.loads(path.read_bytes())
        if table["format"] != FORMAT:
            raise ValueError(f"it has format {table['format']!r}, and this release reads format {FORMAT}: upgrade")
        return table, {key: _config(key, entry) for key, entry in table["entries"].items()}
    except FileNotFoundError:
        return {}, {}
    except (json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"it is damaged ({type(error).__name__}: {error}): mend or delete it") from None


def _config(key: str, entry: dict[str, Any]) -> Config:
    try:
        return Config(**entry["config"])
    except ValueError as error:
        raise ValueError(f"its entry {key!r} is damaged ({error}): mend or delete it") from None


def _report(path: Path, error: Exception) -> None:
    if path not in _reported:
        _reported.add(path)
        _log.warning(
            "triton_deform cannot use the tuning table %s: %s. It is left as it is, and new results last only for "
            "this process. TRITON_DEFORM_CACHE_DIR chooses another folder.",
            path,
            error,
        )
