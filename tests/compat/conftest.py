import sys

import pytest

from triton_deform import compat, disable, enable


@pytest.fixture(autouse=True)
def _uninstalled():
    yield
    disable()
    compat.uninstall()


@pytest.fixture(params=["torch", "triton"])
def backend(request):
    """The stand-ins are installed, and run on each backend in turn."""
    if request.param == "triton":
        pytest.importorskip("triton")
    enable(backend=request.param)
    return request.param


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    """Writes {path: source} where Python will find it."""

    def write(files):
        for path, source in files.items():
            (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / path).write_text(source)
        monkeypatch.syspath_prepend(tmp_path)

    yield write
    for entry in tmp_path.iterdir():
        for name in [name for name in sys.modules if name.partition(".")[0] == entry.stem]:
            del sys.modules[name]


@pytest.fixture
def package(checkout):
    """Writes a package that imports its extension while it is being imported, as detrex does."""

    def write(name, extension, source=None):
        built = {} if source is None else {f"{name}/{extension}.py": source}
        checkout({f"{name}/__init__.py": f"from . import {extension} as extension", **built})

    return write
