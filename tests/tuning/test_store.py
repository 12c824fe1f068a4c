import json
import subprocess
import sys
from pathlib import Path

import pytest

from triton_deform.tuning import Config, store

FORMAT_1 = """{"format": 1, "gpu": "NVIDIA H100", "entries": {"some key": {"us": 12.5, "heuristic_us": 20.0, "config":
{"queries": 64, "heads": 2, "warps": 4, "chunks": 2, "split": 1, "band": 8, "algorithm": "binned", "block": 64}}}}"""
ENTRY = store.Entry(Config(points=2, registers=80), (Config(warps=4),))


@pytest.fixture
def table():
    path = store.user_table("NVIDIA H100")
    path.parent.mkdir()
    return path


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_format_1_table_from_another_machine_opens_and_grows(table, encoding):
    table.write_text(FORMAT_1, encoding, newline="\r\n")
    assert table.name == "nvidia-h100.json" and store.write(table, "NVIDIA H100", "new", ENTRY, us=1.0)
    assert store.read(table) == {"some key": store.Entry(Config(64, 2, 4, 2, 1, 8, "binned", 64)), "new": ENTRY}
    assert json.loads(table.read_text())["entries"]["some key"]["us"] == 12.5


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (FORMAT_1[:70], "damaged"),
        ("", "damaged"),
        ("[1]", "damaged"),
        ('{"format": 1, "entries": []}', "damaged"),
        (FORMAT_1.replace('"warps": 4', '"warps": 5'), "'some key' is damaged (warps must"),
        (FORMAT_1.replace('"format": 1', '"format": 3'), "format 3"),
    ],
)
def test_an_unusable_table_gives_one_message_and_stays(table, text, cause, caplog):
    table.write_text(text)
    assert store.read(table) == {} and not store.write(table, "NVIDIA H100", "key", ENTRY)
    assert table.read_text() == text
    assert len(caplog.records) == 1 and cause in caplog.text and str(table) in caplog.text


def test_a_linked_table_stays_linked_and_keeps_its_permissions(table, tmp_path):
    shared = tmp_path / "team.json"
    shared.write_text(FORMAT_1)
    shared.chmod(0o666)
    table.symlink_to(shared)
    assert store.write(table, "NVIDIA H100", "new", ENTRY)
    assert table.is_symlink() and store.read(shared).keys() == {"some key", "new"}
    assert shared.stat().st_mode & 0o777 == 0o666


@pytest.mark.parametrize("error", [PermissionError, NotImplementedError])
def test_a_folder_that_cannot_be_written_or_locked_gives_one_message(table, error, monkeypatch, caplog):
    def refuse(*args, **kwargs):
        raise error("Read-only file system")

    monkeypatch.setattr(Path, "mkdir", refuse)
    assert not any(store.write(table, "NVIDIA H100", key, ENTRY) for key in "ab")
    assert len(caplog.records) == 1 and "Read-only" in caplog.text


@pytest.mark.skipif(sys.platform == "win32", reason="needs fork")
def test_eight_ranks_lose_no_entry(table):
    code = """if True:
        import multiprocessing
        from triton_deform.tuning import Config, store
        def rank(number):
            for entry in range(10):
                store.write(store.user_table("NVIDIA H100"), "NVIDIA H100", f"{number} {entry}", store.Entry(Config()))
        with multiprocessing.get_context("fork").Pool(8) as pool:
            pool.map(rank, range(8), 1)
    """
    subprocess.run([sys.executable, "-c", code], check=True, cwd=Path(store.__file__).parents[2])
    assert len(store.read(table)) == 80
