"""The hosts' whole models with random weights, patched against unpatched. Run `python -m bench.models`."""

import argparse
import copy
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import torch
from tabulate import tabulate
from torch import Tensor, nn

import triton_deform
from bench.alternating import Step, alternate
from bench.host_models import MODELS, Loss
from triton_deform.comparison import meters
from triton_deform.comparison.measure import device_name

CPU_IMAGE = (384, 384)
PASSES = ("inference", "training step", "attention layers, forward")
HEADERS = ("model", "input", "pass", "ms", "patched ms", "speed-up", "peak MB", "patched MB", "rel. error")

Run = Callable[[nn.Module], Any]  # an inference on one batch


def layer_calls(model: nn.Module, layers: list[str], run: Run) -> list[Any]:
    """The (name, args, kwargs) of each call that an inference makes to these layers."""
    calls: list[Any] = []
    names = {model.get_submodule(name): name for name in layers}
    hooks = [
        layer.register_forward_pre_hook(lambda layer, *given: calls.append((names[layer], *given)), with_kwargs=True)
        for layer in names
    ]
    with torch.no_grad():
        run(model.eval())
    for hook in hooks:
        hook.remove()
    return calls


def steps(model: nn.Module, run: Run, loss_of: Loss, calls: list[Any], device: str, bf16: bool) -> list[Step]:
    """One for each of `PASSES`."""
    # With no learning rate both models keep the same weights, and the step costs the same.
    optimiser = torch.optim.AdamW(model.parameters(), lr=0)
    autocast = torch.autocast(device, torch.bfloat16, enabled=bf16)
    layers = [(model.get_submodule(name), args, kwargs) for name, args, kwargs in calls]

    def infer() -> None:
        with torch.no_grad(), autocast:
            run(model)

    def train() -> None:
        with autocast:
            loss = loss_of(model)
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()

    def attend() -> list[Tensor]:
        with torch.no_grad(), autocast:
            outputs = [layer(*args, **kwargs) for layer, args, kwargs in layers]
        return [output[0] if isinstance(output, tuple) else output for output in outputs]

    return [infer, train, attend]


def compare(name: str, shape: tuple[int, ...], device: str, bf16: bool, rounds: int) -> list[tuple[Any, ...]]:
    torch.manual_seed(0)
    pixels = torch.randn(shape, device=device)
    host, loss_of = MODELS[name].build(pixels)
    patched = copy.deepcopy(host.to(device))

    def run(model: nn.Module) -> Any:
        return MODELS[name].infer(model, pixels)

    calls = layer_calls(host, list(triton_deform.patch(patched).switched), run)
    pairs = list(zip(*(steps(model, run, loss_of, calls, device, bf16) for model in (host, patched)), strict=True))
    # Whole outputs are no measure: a top-k or a mask threshold turns a rounding into another result.
    outputs = zip(*(attend() for attend in pairs[-1]), strict=True)
    error = torch.stack([(ours - theirs).float().norm() / theirs.float().norm() for theirs, ours in outputs]).max()
    rows = []
    for label, pair in zip(PASSES, pairs, strict=True):
        for model in (host, patched):
            model.train(label == "training step")
        before, after = alternate(pair, rounds, torch.get_num_threads(), device)
        peaks = [meters.peak_bytes(step, device) / 1e6 for step in pair]
        checked = error.item() if pair is pairs[-1] else None
        rows.append((name, "×".join(map(str, shape)), label, before, after, before / after, *peaks, checked))
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.models", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, help="default: all whose packages are installed")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--dtype", choices=("fp32", "bf16"), default="fp32", help="bf16 runs under autocast")
    parser.add_argument("--batch", type=int, help="default: 2 on a GPU, 1 on a CPU")
    parser.add_argument("--image", type=int, nargs=2, metavar=("H", "W"), help="default: the paper's, or 384 on a CPU")
    parser.add_argument("--rounds", type=int, help="timed steps of each model; default: 20 on a GPU, 5 on a CPU")
    args = parser.parse_args()
    gpu = args.device == "cuda"
    if gpu and not torch.cuda.is_available():
        parser.error("--device cuda needs a GPU, and torch sees none")
    if any(count is not None and count < 1 for count in (args.batch, args.rounds)):
        parser.error("--batch and --rounds must be positive")
    missing = {name: [each for each in model.packages if find_spec(each) is None] for name, model in MODELS.items()}
    names = args.models or [name for name in MODELS if not missing[name]] or list(MODELS)
    for name in names:
        if missing[name]:
            parser.error(f"{name} needs {' and '.join(missing[name])}, which the extras `models` and `hosts` bring")
        least, step = MODELS[name].min_side, MODELS[name].side_step
        if any(side < least or side % step for side in args.image or ()):
            parser.error(f"{name} needs --image sides from {least}, in steps of {step}")

    print(f"{device_name(args.device)}, torch {torch.__version__}, {args.dtype}\n", flush=True)
    rows = []
    for name in names:
        shape = (args.batch or (2 if gpu else 1), 3, *(args.image or (MODELS[name].gpu_image if gpu else CPU_IMAGE)))
        rows += compare(name, shape, args.device, args.dtype == "bf16", args.rounds or (20 if gpu else 5))
    print(tabulate(rows, HEADERS, tablefmt="github", floatfmt=("", "", "", ".1f", ".1f", ".2f", ".0f", ".0f", ".0e")))


if __name__ == "__main__":
    main()
