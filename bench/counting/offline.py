"""A stand-in for Triton's GPU driver: the real launchers compile for a real target, and launches are only recorded."""

import re
import subprocess
import tempfile
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget

from triton_deform.kernels import launch

TARGETS = {
    "sm_75": (GPUTarget("cuda", 75, 32), 65_536),
    "sm_80": (GPUTarget("cuda", 80, 32), 101_376),  # the shared memory of the family's smaller cards
    "sm_90": (GPUTarget("cuda", 90, 32), 232_448),
    "sm_100": (GPUTarget("cuda", 100, 32), 232_448),
    "gfx942": (GPUTarget("hip", "gfx942", 64), 65_536),
}


class Driver:
    """Each target is a device of its own, because Triton keeps its compiled kernels by device."""

    def __init__(self, name: str) -> None:
        self.index, (self.target, shared) = list(TARGETS).index(name), TARGETS[name]
        self.compiled: list[SimpleNamespace] = []  # name, metadata, binary
        self.launches: list[tuple[SimpleNamespace, int]] = []  # with their number of programs
        self.recording = True
        self.utils = SimpleNamespace(
            load_binary=self._load,
            unload_module=lambda module: None,
            get_device_properties=lambda device: {"max_shared_mem": shared},
        )

    def get_current_device(self) -> int:
        return self.index

    def get_current_stream(self, device: int) -> int:
        return 0

    def get_current_target(self) -> GPUTarget:
        return self.target

    def get_active_torch_device(self) -> torch.device:
        return torch.device("cpu")

    def launcher_cls(self, source: Any, metadata: Any) -> Any:
        self.compiled.append(SimpleNamespace(name=metadata.name, metadata=metadata, binary=None))

        def record(x: int, y: int, z: int, stream: int, kernel: SimpleNamespace, *arguments: Any) -> None:
            if self.recording:
                assert len(arguments) - 4 == len(source.signature), "a launch must pass every parameter"
                self.launches.append((kernel, x * y * z))

        return record

    def _load(self, name: str, binary: bytes, shared: int, device: int) -> tuple[Any, ...]:
        self.compiled[-1].binary = binary
        return object(), self.compiled[-1], 0, 0, 1024


def activate(target: str = "sm_90") -> Driver:
    """Make `backend="triton"` compile for `target` on CPU tensors, for the rest of this process."""
    assert not triton.knobs.runtime.interpret, "TRITON_INTERPRET must be off"
    driver = Driver(target)
    triton.runtime.driver.set_active(driver)
    launch.runs_on = lambda device: True
    return driver


def _cuobjdump(kernel: SimpleNamespace, option: str) -> str:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernel.cubin")
        path.write_bytes(kernel.binary)
        return subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, option, path], text=True)


def resources(kernel: SimpleNamespace) -> dict[str, int]:
    """REG is registers for each thread, and STACK the bytes that it spills."""
    return {name: int(number) for name, number in re.findall(r"([A-Z]+):(\d+)", _cuobjdump(kernel, "-res-usage"))}


def instructions(kernel: SimpleNamespace) -> list[str]:
    """The machine code. Instruction i is at address 16·i."""
    return re.findall(r"/\*[0-9a-f]{4,}\*/\s+(.*?)\s*;", _cuobjdump(kernel, "-sass"))


def sampling_loop(code: list[str]) -> list[str]:
    """The innermost loop that holds the matrix products, or else the gathers, or else the stores."""
    jumps = [(int(m[1], 16) // 16, i) for i, line in enumerate(code) if (m := re.search(r"BRA.* 0x([0-9a-f]+)", line))]
    loops = [code[start : end + 1] for start, end in jumps if start < end]
    work = next(kind for kind in (r"HG?MMA", r"^@.*LDG", r"STG") if any(re.search(kind, line) for line in code))

    def count(lines: list[str]) -> int:
        return sum(bool(re.search(work, line)) for line in lines)

    return min((loop for loop in loops if 2 * count(loop) > count(code)), key=len, default=code)
