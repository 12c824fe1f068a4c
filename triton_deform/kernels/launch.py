"""Launching with little host time."""

from typing import Any

import torch
import triton
import triton.language as tl


def runs_on(device: torch.device) -> bool:
    return device.type == "cuda" or (device.type == "cpu" and triton.knobs.runtime.interpret)


def _target() -> Any:
    return None if triton.knobs.runtime.interpret else triton.runtime.driver.active.get_current_target()


def dot_precision(dtype: torch.dtype) -> str:
    """How to multiply an fp32 matrix by one of `dtype`, without losing bits that a result of `dtype` would show."""
    target = _target()
    if target is not None and (target.backend != "cuda" or target.arch < 80):
        return "ieee"
    return "halves" if dtype == torch.bfloat16 else "tf32x3"  # Small weights would underflow in fp16.


class Launch:
    """A kernel with its grid and constants, for arguments whose types and alignment never change.

    Triton works out the specialisation of every argument on every launch, which takes longer than a decoder's kernel
    runs. So only the first launch goes that way, and later ones go straight to the kernel that it compiled.
    """

    def __init__(self, kernel: Any, grid: tuple[int, int], warps: int, *constants: Any) -> None:
        """`constants` are named tuples, and the kernel's last arguments."""
        self.kernel, self.grid = kernel, (*grid, 1)
        # A config counts warps of 32 threads, and AMD's are of 64.
        self.warps = max(1, warps * 32 // target.warp_size) if (target := _target()) else warps
        self.constants = [group._make(map(tl.constexpr, group)) for group in constants]
        self.run: Any = None

    def __call__(self, *arguments: Any) -> None:
        if self.run is not None:
            self.run(*arguments, *self.constants)
            return
        options = {"num_warps": self.warps, "num_stages": 1, "enable_fp_fusion": True}
        compiled = self.kernel[self.grid](*arguments, *self.constants, **options)
        if compiled is not None:  # The interpreter compiles nothing.
            self.run = compiled[self.grid]
