"""Which calls share a config, which configs are worth timing, and which serves untimed."""

from dataclasses import replace
from itertools import product
from typing import Any, NamedTuple

import torch

from triton_deform.kernels.config import Config, line_heads, lowered, query_grid, row_pieces, vector_width
from triton_deform.problem import Pass, Problem

FULL_GPU = 2**18  # threads, about what an H100 holds at once
LARGE_ROWS = 4**8  # Even with short rows, this many give every multiprocessor several large programs.
BINNED_SAMPLES = 2**18  # With fewer, the binned pass's launches cost the host more time than they save the GPU.
ROW_BUCKETS = (0, *(4**power for power in range(6, 16)))


class Bucket(NamedTuple):
    """All that a key and a config know of the sizes that change in training."""

    rows: int  # B·Q·M, rounded down to a power of four, or 0 for a call so small that only its latency counts
    dense: bool  # whether a pixel gets several samples, so that summing them on chip can pay

    @classmethod
    def of(cls, problem: Problem) -> "Bucket":
        rows = problem.batch * problem.queries * problem.heads
        dense = problem.queries * problem.samples >= 3 * problem.pixels
        return cls(max(bucket for bucket in ROW_BUCKETS if bucket <= rows), dense)


def nearest_buckets(problem: Problem) -> list[Bucket]:
    """All buckets, beginning with the call's own."""
    own = Bucket.of(problem)
    buckets = [Bucket(rows, dense) for rows in ROW_BUCKETS for dense in (own.dense, not own.dense)]
    return sorted(buckets, key=lambda bucket: abs(ROW_BUCKETS.index(bucket.rows) - ROW_BUCKETS.index(own.rows)))


def key(problem: Problem, pass_: Pass, bucket: Bucket | None = None) -> str:
    """The name of a kind of call in a stored table."""
    bucket = bucket or Bucket.of(problem)
    variant = [problem.operator] + ["box"] * problem.box + ["discrete"] * problem.discrete
    if problem.window is not None:
        variant += [f"stride={problem.window.stride_y}x{problem.window.stride_x}"]
    if pass_.backward:
        variant += ["backward", "+".join(["value"] * pass_.needs.value + ["points"] * pass_.needs.points)]
    else:
        variant += ["forward"]
    return " ".join(
        [
            *variant,
            "/".join(str(dtype).removeprefix("torch.") for dtype in problem.dtypes),
            f"views={problem.views} M={problem.heads} D={problem.channels} P={'+'.join(map(str, problem.points))}",
            f"rows>={bucket.rows}",
            "dense" if bucket.dense else "sparse",
            "scattered" if query_grid(problem) is None else "grid",
        ]
    )


def _vector(problem: Problem, pass_: Pass, algorithm: str) -> int:
    return vector_width(problem, atomics=pass_.needs.value and algorithm == "direct")


def _wish(problem: Problem, pass_: Pass, bucket: Bucket, algorithm: str) -> Config:
    """The best guess for one algorithm, before it is lowered to what the call can use."""
    traits, half = problem.traits, problem.dtypes[0].itemsize == 2
    threads = bucket.rows * row_pieces(problem, _vector(problem, pass_, algorithm))
    # Two chunks halve the coordinate arithmetic. But an atomic should cover a whole cache line, and fp64 has no
    # registers to spare.
    chunks = 1 if (pass_.needs.value and algorithm == "direct") or problem.compute_dtype == torch.float64 else 2
    # A small call needs many programs, and many teams for each query.
    split = 1 if 2 * threads >= FULL_GPU else 2 if 4 * threads >= FULL_GPU else 4
    # Neighbouring heads spread a load over the cache banks, and their offsets share cache lines.
    heads = line_heads(problem) if problem.window is None else max(line_heads(problem), 4)
    points = 2 if traits.skips_views else 4  # Cameras take many registers.
    wish = Config(queries=1024, heads=heads, warps=4, band=4, algorithm=algorithm, block=64, points=points)
    if traits.locations == "shared":  # A program with few queries takes few needless turns.
        return replace(wish, heads=8, warps=2 if pass_.backward else 2 * min(split, 2), chunks=chunks, split=split)
    if threads < FULL_GPU and bucket.rows < LARGE_ROWS:
        return replace(wish, heads=heads if query_grid(problem) is not None else max(heads, 4), split=split)

    # A large patch of queries reads each pixel many times from L1. Registers are limited so that 24 or 32 warps stay
    # resident, and the points in flight are those that then fit.
    wish = replace(wish, warps=8, band=8, chunks=chunks)
    if chunks == 1:
        return wish
    if pass_.backward and traits.skips_views:
        return replace(wish, chunks=1 if half else 2, points=1, registers=80)
    if half or traits.skips_views:
        return replace(wish, points=2, registers=80)
    return replace(wish, warps=16, points=2 if pass_.backward and problem.samples > 4 else 4, registers=64)


def _algorithms(problem: Problem, pass_: Pass, bucket: Bucket, wide: bool = False) -> list[str]:
    """Those worth timing, the likelier first."""
    if not pass_.needs.value:
        return ["direct"]
    large = bucket.rows * problem.frames * problem.samples >= BINNED_SAMPLES
    if large and bucket.dense:
        return ["binned", "direct"]
    return ["direct", "binned"] if large or bucket.dense or wide else ["direct"]


def _fitted(wish: Config, problem: Problem, pass_: Pass, repeats: int = 1) -> Config:
    config = lowered(wish, problem, pass_.backward, _vector(problem, pass_, wish.algorithm), repeats)
    return config if config.algorithm == "binned" else replace(config, block=Config.block)


def heuristic(problem: Problem, pass_: Pass, deterministic: bool = False) -> Config:
    algorithm = "binned" if deterministic and pass_.needs.value else _algorithms(problem, pass_, Bucket.of(problem))[0]
    return heuristic_for(problem, pass_, algorithm)


def heuristic_for(problem: Problem, pass_: Pass, algorithm: str) -> Config:
    return _fitted(_wish(problem, pass_, Bucket.of(problem), algorithm), problem, pass_)


def candidates(problem: Problem, pass_: Pass, wide: bool = False, bucket: Bucket | None = None) -> list[Config]:
    """The heuristic, the other algorithm, and then the rest in order of promise, since a search may run out of time."""
    bucket = bucket or Bucket.of(problem)
    wishes = [_wish(problem, pass_, bucket, algorithm) for algorithm in _algorithms(problem, pass_, bucket, wide)]
    first = wishes[0]
    near: list[dict[str, Any]] = [
        {"chunks": 3 - first.chunks, "points": 4, "registers": 0},
        {"warps": 8, "points": 4, "registers": 0},
    ]
    if first.warps <= 4:
        near.append({"split": 1 if first.split > 1 else 2})
    else:
        near += [{"warps": 16, "band": 16, "registers": 64}] * (first.warps == 8) + [{"block": 32}]
    found = [_fitted(wish, problem, pass_) for wish in (*wishes, *(replace(first, **change) for change in near))]
    if wide:
        varied = [pair for wish in wishes for pair in _variations(wish, query_grid(problem) is not None)]
        varied.sort(key=lambda pair: pair[0])
        found += [_fitted(wish, problem, pass_, repeats) for _, wish, repeats in varied]
    return list(dict.fromkeys(found))


def _variations(wish: Config, grid: bool) -> list[tuple[int, Config, int]]:
    """For a wide search: how many fields each changes, the config, and how many times it fills its warps."""
    alone: list[dict[str, Any]] = [{"band": band} for band in (1, 4, 16)] + [{"block": block} for block in (32, 128)]
    alone += [{"chunks": 4, "points": 1, "registers": 0}]
    varied = [(1, replace(wish, **change), 1) for change in alone] + [(1, wish, 2)]
    axes = {
        "chunks": (1, 2),
        "heads": (wish.heads, min(16, 2 * wish.heads) if grid else 8),
        "split": (1, 2, 4) if wish.split > 1 else (1,),
    }
    budgets = [(4, 4, 0), (8, 4, 0), (8, 2, 80), (16, 2, 64), (16, 4, 64)]
    for values, budget in product(product(*axes.values()), budgets):
        change: dict[str, Any] = dict(zip((*axes, "warps", "points", "registers"), (*values, *budget), strict=True))
        varied.append((sum(getattr(wish, name) != value for name, value in change.items()), replace(wish, **change), 1))
    return varied
