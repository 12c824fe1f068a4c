"""Which calls share a config, which configs are worth timing, and which serves untimed."""

import math
from itertools import product

from triton_deform.kernels.config import Config, query_grid, row_pieces, vector_width
from triton_deform.problem import PLAIN, Pass, Problem

FULL_GPU = 2**18  # threads, about what an H100 holds at once


def key(problem: Problem, pass_: Pass) -> str:
    """Sizes that change in training enter only as coarse buckets. Stored tables hold these keys."""
    variant = [problem.operator] + ["box"] * problem.box + ["discrete"] * problem.discrete
    if pass_.backward:
        variant += ["backward", "+".join(["value"] * pass_.needs.value + ["points"] * pass_.needs.points)]
    else:
        variant += ["forward"]
    return " ".join(
        [
            *variant,
            "/".join(str(dtype).removeprefix("torch.") for dtype in problem.dtypes),
            f"views={problem.views} M={problem.heads} D={problem.channels} P={'+'.join(map(str, problem.points))}",
            f"rows>={_rows(problem)}",
            "dense" if _dense(problem) else "sparse",
            "scattered" if query_grid(problem) is None else "grid",
        ]
    )


def _rows(problem: Problem) -> int:
    """B·Q·M, rounded down to a power of four, and to no fewer than one launch's latency hides."""
    rows = problem.batch * problem.queries * problem.heads
    return 4 ** ((rows.bit_length() - 1) // 2) if rows >= 4096 else 0


def _dense(problem: Problem) -> bool:
    """Whether a pixel gets several samples, so that summing them on chip can pay."""
    return problem.queries * problem.samples >= 3 * problem.pixels


def _pieces(problem: Problem, pass_: Pass, algorithm: str) -> int:
    atomics = pass_.needs.value and algorithm == "direct"
    return row_pieces(problem, vector_width(problem, atomics))


def _config(problem: Problem, pass_: Pass, algorithm: str, warps: int, repeats: int = 1, **wish: int) -> Config:
    """The config that fills `warps` warps `repeats` times, with each wish lowered to what the call can use."""
    pieces = _pieces(problem, pass_, algorithm)
    chunks, heads = min(wish["chunks"], pieces), math.gcd(wish["heads"], problem.heads)
    split = 1 if pass_.backward else math.gcd(wish["split"], problem.samples)
    queries = min(max(32 * warps * repeats * chunks // (pieces * heads * split), 1), 1024)
    band = 1 if query_grid(problem) is None else min(wish["band"], queries)
    block = wish["block"] if algorithm == "binned" else Config.block
    return Config(queries, heads, warps, chunks, split, band, algorithm, block)


def _wishes(problem: Problem, pass_: Pass, algorithm: str) -> dict[str, int]:
    pieces = _pieces(problem, pass_, algorithm)
    threads = _rows(problem) * pieces
    large, grid = threads >= 2 * FULL_GPU, query_grid(problem) is not None
    atomics = pass_.needs.value and algorithm == "direct"
    return {
        # A large patch reads each pixel many times from L1. A small call needs many programs instead.
        # The fused variants would spill registers with 16 warps.
        "warps": (8 if pass_.backward or problem.operator != PLAIN else 16) if large and grid else 4,
        # Two chunks halve the coordinate arithmetic, but an atomic should cover a whole cache line.
        "chunks": 2 if large and pieces >= 8 and not atomics else 1,
        "heads": 1 if grid else 4,
        "split": 1 if 2 * threads >= FULL_GPU else 2 if 4 * threads >= FULL_GPU else 4,
        "band": 8 if large else 4,
        "block": 32,
    }


def heuristic(problem: Problem, pass_: Pass, deterministic: bool = False) -> Config:
    algorithm = "binned" if deterministic and pass_.needs.value else "direct"
    return _config(problem, pass_, algorithm, **_wishes(problem, pass_, algorithm))


def candidates(problem: Problem, pass_: Pass, wide: bool = False) -> list[Config]:
    """The heuristic, then the others in order of promise, since a search may run out of time."""
    algorithms = ["direct", "binned"] if pass_.needs.value and _dense(problem) else ["direct"]
    base = _wishes(problem, pass_, "direct")
    changes: list[dict[str, int]] = [
        {},
        {"block": 64},
        {"chunks": 3 - base["chunks"]},
        {"split": 1 if base["split"] > 1 else 2},
        {"heads": 2 * base["heads"]},
        {"warps": (4 if pass_.backward else 16) if base["warps"] == 8 else 8},
    ]
    if wide:
        axes = {
            "warps": (8, 16, 4),
            "repeats": (1, 2),
            "chunks": (1, 2),
            "heads": (1, 2) if query_grid(problem) is not None else (1, 8),
            "block": (32, 64),
            "split": (1, 2, 4) if base["split"] > 1 else (1,),
        }
        changes += [{"band": band} for band in (1, 4, 16)] + [{"chunks": 4}, {"block": 16}]
        grid = [dict(zip(axes, values, strict=True)) for values in product(*axes.values())]
        changes += sorted(grid, key=lambda change: sum(base.get(name, 1) != n for name, n in change.items()))
    found = [
        _config(problem, pass_, algorithm, **(_wishes(problem, pass_, algorithm) | change))
        for change in changes
        for algorithm in algorithms
    ]
    return list(dict.fromkeys(found))
