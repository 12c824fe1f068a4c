"""What the training benchmarks share: options, the loop and the report."""

import argparse
import csv
import resource
import statistics
import sys
import time
from collections.abc import Callable
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure
from tabulate import tabulate
from torch import Tensor, nn
from tqdm import trange

HELD_OUT_SEED = 2**31  # No training run gets it: `seed` is below it, and ranks add multiples of 2**32.
LEARNING_RATE = 2e-3
RUN = ("model", "backend", "seed")  # The columns that name a run. "step" and the measures follow.

Row = dict[str, Any]


def whole_number(least: int) -> Callable[[str], int]:
    def number(text: str) -> int:
        if not least <= int(text) < HELD_OUT_SEED:
            raise argparse.ArgumentTypeError(f"must be from {least} to {HELD_OUT_SEED - 1}, got {text}")
        return int(text)

    return number


def parser(description: str | None, steps: int, batch: int, name: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    backends = ("auto", "triton", "torch", "reference")
    add("--backend", nargs="+", default=["auto"], choices=backends, help="reference is the grid_sample definition")
    add("--seed", nargs="+", default=[0], type=whole_number(0), help="of the weights and the training data")
    add("--steps", default=steps, type=whole_number(1), help="optimiser steps")
    add("--batch", default=batch, type=whole_number(1), help="samples in a step, for each process")
    add("--evaluate-every", default=200, type=whole_number(1), help="steps between evaluations on held-out data")
    add("--device", default="cuda" if torch.cuda.is_available() else "cpu", choices=("cpu", "cuda"), help="to train on")
    add("--out", default=Path(f"bench/out/{name}.csv"), type=Path, help="the results; their plot goes beside them")
    return parser


def train(
    model: nn.Module,
    next_loss: Callable[[], tuple[Tensor, Tensor]],
    evaluate: Callable[[], dict[str, float]],
    run: tuple[str, str, int],
    options: argparse.Namespace,
    lead: bool = True,
) -> list[Row]:
    """Returns a row for each evaluation. Only the `lead` process evaluates.

    `next_loss` gives the loss to minimise and the part of it to report.
    """
    optimiser = torch.optim.AdamW(model.parameters(), LEARNING_RATE, weight_decay=1e-4, fused=True)
    # A twentieth of the steps warm up, and the last three tenths decay to zero.
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimiser, lambda step: min(1, (step + 1) / options.steps / 0.05, (1 - step / options.steps) / 0.3)
    )
    rows, losses, times = [], [], []
    scores: dict[str, float] = {}
    bar = trange(1, options.steps + 1, desc="{} {} seed {}".format(*run), disable=not lead)
    for step in bar:
        start = time.perf_counter()
        loss, reported = next_loss()
        optimiser.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1, error_if_nonfinite=True)
        optimiser.step()
        schedule.step()
        losses.append(reported.item())  # It waits for the device, so the time covers the whole step.
        times.append(time.perf_counter() - start)
        if lead and (step % options.evaluate_every == 0 or step == options.steps):
            model.eval()
            with torch.no_grad():
                scores = evaluate()
            model.train()
            measures = {"loss": statistics.mean(losses), **scores, "step_ms": 1000 * statistics.median(times)}
            rows.append(dict(zip(RUN, run, strict=True), step=step) | {k: round(v, 4) for k, v in measures.items()})
            losses, times = [], []
        bar.set_postfix({"loss": reported.item(), **scores}, refresh=False)
    return rows


def report(rows: list[Row], options: argparse.Namespace) -> None:
    """Write every row and the plot, and print each run's last row and the peak memory."""
    out = options.out
    out.parent.mkdir(parents=True, exist_ok=True)
    with out.with_suffix(".csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0], lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)
    runs = [list(run) for _, run in groupby(rows, lambda row: [row[column] for column in RUN])]
    _plot(runs).savefig(out.with_suffix(".png"))
    print(tabulate([run[-1] for run in runs], "keys"))
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    on_gpu = f", {torch.cuda.max_memory_allocated() / 2**20:.0f} MiB on the GPU" if options.device == "cuda" else ""
    print(f"Peak memory: {resident / 2**20:.0f} MiB resident{on_gpu}")
    print(f"Wrote {out.with_suffix('.csv')} and {out.with_suffix('.png')}")


def _plot(runs: list[list[Row]]) -> Figure:
    """A panel for each measure. The seeds of one model and backend share a colour."""
    measures = [column for column in runs[0][0] if column not in (*RUN, "step", "step_ms")]
    names = ["{model}, {backend}".format(**run[0]) for run in runs]
    figure = Figure((4 * len(measures), 3.5), layout="constrained")
    for axes, measure in zip(figure.subplots(1, len(measures)), measures, strict=True):
        lines = {}
        for name, run in zip(names, runs, strict=True):
            steps, values = ([row[column] for row in run] for column in ("step", measure))
            (lines[name],) = axes.plot(steps, values, ".-", color=f"C{list(dict.fromkeys(names)).index(name)}")
        axes.set(xlabel="step", title=measure)
    figure.axes[0].legend(lines.values(), lines)
    return figure
