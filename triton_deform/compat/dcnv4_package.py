"""The package `DCNv4`. Where its Python code is at hand, that code runs on our `ext`. Elsewhere all of it is ours."""

from triton_deform.compat.dcnv4 import DCNv4Function, dcnv4_backward, dcnv4_forward
from triton_deform.compat.dcnv4_layer import DCNv4
from triton_deform.compat.extension import Extension
from triton_deform.compat.flash_deform_attn import (
    FlashDeformAttnFunction,
    flash_deform_attn_backward,
    flash_deform_attn_forward,
)
from triton_deform.nn import MSDeformAttn


def _no_launch_parameters(*sizes: int) -> tuple[int, int]:
    """The package's own search for them tries every divisor of B·Q in Python, at every call. Our `ext` needs none."""
    return 0, 0


_ENTRY_POINTS = dcnv4_forward, dcnv4_backward, flash_deform_attn_forward, flash_deform_attn_backward
_EXT = Extension("DCNv4.ext", {function.__name__: function for function in _ENTRY_POINTS})
_FUNCTIONS = (
    Extension(
        "DCNv4.functions.dcnv4_func",
        dict.fromkeys(("findspec", "find_spec_bwd"), _no_launch_parameters),
        supplies={"DCNv4Function": DCNv4Function},
    ),
    Extension(
        "DCNv4.functions.flash_deform_attn_func",
        dict.fromkeys(("findspec", "findspec_bwd"), _no_launch_parameters),
        supplies={"FlashDeformAttnFunction": FlashDeformAttnFunction},
        # It fails to import without a GPU, and on any that it does not list.
        load_errors=(ImportError, AssertionError, RuntimeError),
    ),
)
_MODULES = (
    Extension("DCNv4.modules.dcnv4", {}, supplies={"DCNv4": DCNv4}),
    Extension("DCNv4.modules.flash_deform_attn", {}, supplies={"FlashDeformAttn": MSDeformAttn}),
)


def _package(name: str, *submodules: Extension) -> Extension:
    """Each of its packages exports all that its submodules supply."""
    exports = {export: item for submodule in submodules for export, item in submodule.supplies.items()}
    return Extension(name, {}, supplies=exports, submodules=submodules)


EXTENSIONS = [_package("DCNv4", _EXT, _package("DCNv4.functions", *_FUNCTIONS), _package("DCNv4.modules", *_MODULES))]
