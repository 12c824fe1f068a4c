"""How a kernel divides its work. A config changes speed and the order of sums, never what is computed."""

import math
from dataclasses import dataclass, fields, replace

from triton_deform.problem import MAX_SIDE, Problem

ALGORITHMS = ("direct", "binned")
_LARGEST = {"queries": 1024, "heads": 16, "warps": 16, "chunks": 4, "split": 8, "band": 64, "block": 256, "points": 4}
MOST_REPEATS = 8  # times that a program's work may fill its warps
MOST_SPARE_HEADS = 0.25  # as a share of M, where a program's heads do not divide it
CACHE_LINE = 128  # bytes


@dataclass(frozen=True)
class Config:
    """Every number but `registers` is a power of two. One that a call cannot use is lowered."""

    queries: int = 32  # for each program
    heads: int = 1  # for each program
    warps: int = 8
    chunks: int = 1  # 16-byte pieces of a row that one thread handles: more of them share its coordinate arithmetic
    split: int = 1  # forward only: groups of threads that share a query's points, to fill the GPU with a small call
    band: int = 1  # where queries are pixels, a program takes a patch of this height instead of a strip
    algorithm: str = "direct"  # backward only: how the value gradient is summed
    block: int = 32  # binned only: sorted samples that one team sums
    points: int = 4  # whose loads a thread has in flight together. Fewer need fewer registers
    registers: int = 0  # NVIDIA only: the most for each thread, which keeps more warps resident. 0 sets no limit

    def __post_init__(self) -> None:
        if self.algorithm not in ALGORITHMS:
            raise ValueError(f"algorithm must be 'direct' or 'binned', got {self.algorithm!r}")
        for name, largest in _LARGEST.items():
            number = getattr(self, name)
            if type(number) is not int or not 1 <= number <= largest or number & (number - 1):
                raise ValueError(f"{name} must be a power of two from 1 to {largest}, got {number!r}")
        if type(self.registers) is not int or not (self.registers == 0 or 32 <= self.registers <= 128):
            raise ValueError(f"registers must be 0, or from 32 to 128, got {self.registers!r}")

    def __str__(self) -> str:
        return " ".join(f"{field.name}={getattr(self, field.name)}" for field in fields(self))


def power_of_two(number: int) -> int:
    """The least power of two that is not below `number`."""
    return 1 << max(number - 1, 0).bit_length()


def vector_width(problem: Problem, atomics: bool = False) -> int:
    """Channels in one thread's widest access. Atomics are on the wider type of the sums."""
    return math.gcd(problem.channels, 16 // (problem.compute_dtype if atomics else problem.dtypes[0]).itemsize)


def row_pieces(problem: Problem, vector: int) -> int:
    """The vectors of a row that are handled side by side. A longer row takes several sweeps."""
    return min(32, power_of_two(problem.channels // vector))


def frame_points(problem: Problem) -> tuple[int, ...]:
    """Each level's points in one round of a kernel's outer loop. That loop takes shared locations one at a time."""
    return (1,) * len(problem.points) if problem.traits.locations == "shared" else problem.points


def group_size(problem: Problem) -> int:
    """The most points that can be loaded together. They lie on one level."""
    return math.gcd(4, *frame_points(problem))


def query_grid(problem: Problem) -> tuple[int, ...] | None:
    """The (H, W) that the queries form, () if they are the maps' own pixels, or None if they form no grid."""
    side = math.isqrt(problem.queries)
    if problem.grid:
        return problem.grid if problem.grid[1] <= MAX_SIDE else None
    if problem.traits.locations == "shared":
        return None
    if problem.traits.views == "cameras":
        return (side, side) if side * side == problem.queries else None
    return () if problem.queries == problem.pixels else None


def line_heads(problem: Problem) -> int:
    """How many heads' rows of the value share a cache line, up to the eight that one cycle can serve."""
    return max(1, CACHE_LINE // power_of_two(max(16, problem.channels * problem.dtypes[0].itemsize)))


def lowered(config: Config, problem: Problem, backward: bool, vector: int, repeats: int = MOST_REPEATS) -> Config:
    """The nearest config that a call can use, with no more queries than fill its warps `repeats` times."""
    pieces = row_pieces(problem, vector)
    chunks, heads = min(config.chunks, pieces), config.heads
    while -problem.heads % heads > MOST_SPARE_HEADS * problem.heads:
        heads //= 2
    split = 1 if backward else math.gcd(config.split, sum(frame_points(problem)))
    queries = max(1, min(config.queries, repeats * 32 * config.warps * chunks // (pieces * heads * split)))
    band = 1 if query_grid(problem) is None else min(config.band, queries)
    return replace(config, queries=queries, heads=heads, chunks=chunks, split=split, band=band)
