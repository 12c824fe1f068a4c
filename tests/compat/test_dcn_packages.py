"""How `DCNv3` and `DCNv4` are imported."""

import importlib
import sys

import pytest

from triton_deform import compat, nn
from triton_deform.compat import dcnv3, dcnv4

WRAPPER = "import DCNv3, pkg_resources\nversion = float(pkg_resources.get_distribution('DCNv3').version)"


@pytest.fixture
def no_pkg_resources(monkeypatch, tmp_path):
    monkeypatch.delitem(sys.modules, "pkg_resources", raising=False)
    monkeypatch.syspath_prepend(tmp_path)  # This saves the whole path, and restores it after the test.
    del sys.path[1:]


def test_the_version_query_beside_pkg_resources(checkout, no_pkg_resources):
    checkout({"wrapper.py": WRAPPER, "pkg_resources.py": "get_distribution = str.upper"})
    compat.install()
    wrapper = importlib.import_module("wrapper")
    assert wrapper.version == 1.1 and wrapper.pkg_resources.get_distribution("other") == "OTHER"
    compat.uninstall()
    assert wrapper.pkg_resources.get_distribution is str.upper


def test_only_the_wrapper_is_lent_a_missing_pkg_resources(checkout, no_pkg_resources):
    checkout({"wrapper.py": WRAPPER, "second_wrapper.py": WRAPPER, "library.py": "import pkg_resources"})
    before = list(sys.meta_path)
    compat.install()
    for name in ("wrapper", "second_wrapper"):
        assert importlib.import_module(name).version == 1.1
        with pytest.raises(ModuleNotFoundError, match="pkg_resources"):
            importlib.import_module("library")
    compat.uninstall()
    assert sys.meta_path == before


def test_detrex_has_dcnv3_in_its_own_extension():
    compat.install()
    assert importlib.import_module("detrex._C").dcnv3_backward is dcnv3.dcnv3_backward


@pytest.mark.parametrize("files", [{}, {"DCNv4/README.md": ""}], ids=["absent", "beside a checkout"])
def test_dcnv4_where_it_is_not_installed(files, checkout):
    checkout(files)
    compat.install("DCNv4")
    import DCNv4
    from DCNv4.functions import DCNv4Function, FlashDeformAttnFunction
    from DCNv4.modules.dcnv4 import DCNv4 as Layer

    assert DCNv4.DCNv4 is Layer is compat.DCNv4
    assert DCNv4.DCNv4Function is DCNv4Function is compat.DCNv4Function
    assert DCNv4.FlashDeformAttnFunction is FlashDeformAttnFunction is compat.FlashDeformAttnFunction
    assert DCNv4.FlashDeformAttn is DCNv4.modules.FlashDeformAttn is nn.MSDeformAttn
    assert DCNv4.ext.dcnv4_forward is dcnv4.dcnv4_forward and not hasattr(DCNv4, "DCNv5")
    compat.uninstall()
    assert not [name for name in sys.modules if name.startswith("DCNv4")]


def test_dcnv4s_own_python_code_runs_on_the_stand_in(checkout):
    checkout(
        {
            "DCNv4/__init__.py": "from .functions import *\nDCNv4 = 'its own layer'",
            "DCNv4/functions/__init__.py": "from .flash_deform_attn_func import FlashDeformAttnFunction\n"
            "from .dcnv4_func import DCNv4Function",
            "DCNv4/functions/dcnv4_func.py": "from DCNv4 import ext\nDCNv4Function, findspec = 'its own', max",
            "DCNv4/functions/flash_deform_attn_func.py": "raise NotImplementedError  # on a GPU that it does not know",
        }
    )
    compat.install()
    package = importlib.import_module("DCNv4")
    assert (package.DCNv4, package.DCNv4Function) == ("its own layer", "its own")
    assert package.FlashDeformAttnFunction is compat.FlashDeformAttnFunction
    wrapper = package.functions.dcnv4_func
    assert wrapper.ext.dcnv4_forward is dcnv4.dcnv4_forward and wrapper.findspec(1, 2, 3, 4, 5) == (0, 0)
    compat.uninstall()
    assert wrapper.findspec is max
