"""Launching with little host time."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from triton_deform.kernels.config import Config


def runs_on(device: torch.device) -> bool:
    return device.type == "cuda" or (device.type == "cpu" and triton.knobs.runtime.interpret)


class Constants(dict[str, Any]):
    """A kernel's compile-time values as one argument, whose attributes they are. A string names a dtype.

    It is a dictionary because Triton writes a kernel's constants as JSON whenever a JIT hook is set.
    """

    def __init__(self, fields: NamedTuple) -> None:
        super().__init__(fields._asdict())
        for name, field in self.items():
            setattr(self, name, tl.constexpr(tl.dtype(field) if isinstance(field, str) else field))

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(tuple(self.values()))


class Launch:
    """A kernel with its grid and constants, for arguments whose types and alignment never change.

    Triton works out the specialisation of every argument on every launch, which takes longer than a decoder's kernel
    runs. So only the first launch goes that way, and later ones go straight to the kernel that it compiled.
    """

    def __init__(self, kernel: Any, grid: tuple[int, int], config: Config, constants: NamedTuple) -> None:
        """The config gives the warps and registers, and `constants` become the kernel's last argument."""
        self.kernel, self.grid, self.constants = kernel, (*grid, 1), Constants(constants)
        self.options = {"num_warps": config.warps, "num_stages": 1, "enable_fp_fusion": True}
        if not triton.knobs.runtime.interpret:
            target = triton.runtime.driver.active.get_current_target()
            self.options["num_warps"] = max(1, config.warps * 32 // target.warp_size)  # AMD's have 64 threads.
            if config.registers and target.backend == "cuda":
                self.options["maxnreg"] = config.registers
        self.run: Any = None

    def __call__(self, *arguments: Any) -> None:
        if self.run is not None:
            self.run(*arguments, self.constants)
            return
        compiled = self.kernel[self.grid](*arguments, self.constants, **self.options)
        if compiled is not None:  # The interpreter compiles nothing.
            self.run = compiled[self.grid]
