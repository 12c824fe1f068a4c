"""Attention layers of transformers in ONNX Runtime, patched against unpatched. Run `python -m bench.onnx_runtime`."""

import argparse
import copy
import importlib
import multiprocessing
import os
import resource
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from tabulate import tabulate
from torch import Tensor, nn

import triton_deform
from bench.alternating import alternate
from triton_deform import workloads

# name: (the host's model, the workload that gives the sizes, changes to the host's configuration)
LAYERS: dict[str, tuple[str, str, dict[str, Any]]] = {
    "deformable-detr-encoder": ("deformable_detr", "detr-encoder", {}),
    "deformable-detr-decoder": ("deformable_detr", "detr-decoder", {}),
    "mask2former": ("mask2former", "mask2former", {}),
    "rt-detr-v2": ("rt_detr_v2", "rtdetr-decoder", {}),
    "rt-detr-v2-discrete": ("rt_detr_v2", "rtdetr-decoder", {"decoder_method": "discrete"}),
    "d-fine": ("d_fine", "dfine-decoder", {"decoder_n_points": [3, 6, 3]}),
    "rf-detr": ("rf_detr", "rfdetr-decoder", {"num_feature_levels": 1}),
}
HEADERS = ("layer", "host ms", "ours ms", "speed-up", "host MB", "ours MB", "rel. error")

Inputs = dict[str, Tensor]

os.environ["ORT_DISABLE_TELEMETRY"] = "1"


class Call(nn.Module):
    """A layer as a model whose inputs are some of its keyword arguments."""

    def __init__(self, layer: nn.Module, names: list[str], constants: dict[str, Any]) -> None:
        super().__init__()
        self.layer, self.names, self.constants = layer, names, constants

    def forward(self, *tensors: Tensor) -> Tensor:
        result = self.layer(**dict(zip(self.names, tensors, strict=True)), **self.constants)
        return result if isinstance(result, Tensor) else result[0]


def build(name: str) -> tuple[Call, Inputs]:
    """The host's layer with random weights, and one sample of its workload."""
    import transformers

    model, workload, changes = LAYERS[name]
    sizes = workloads.WORKLOADS[workload]
    width, levels = sizes.heads * sizes.channels, len(sizes.shapes)
    classes = vars(importlib.import_module(f"transformers.models.{model}.modeling_{model}"))
    (host,) = (classes[key] for key in classes if key.endswith("MultiscaleDeformableAttention"))
    config = transformers.AutoConfig.for_model(model, **changes)
    references = workloads.inputs(sizes.problem()).references
    assert references is not None
    if model in ("rt_detr_v2", "d_fine"):
        layer, references = host(config), references[:, :, :1]
    elif model == "mask2former":
        layer = host(width, sizes.heads, levels, sizes.points[0])
    else:
        layer = host(config, sizes.heads, sizes.points[0])
    inputs = {
        "hidden_states": torch.randn(1, sizes.queries, width),
        "encoder_hidden_states": torch.randn(1, sizes.problem().pixels, width),
        "reference_points": references[:1].contiguous(),
    }
    constants: dict[str, Any] = {"spatial_shapes_list": list(sizes.shapes)}
    if model != "mask2former":
        constants["spatial_shapes"] = torch.tensor(sizes.shapes)
    return Call(layer, list(inputs), constants).eval(), inputs


def open_session(path: Path, threads: int) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def peak_megabytes(path: Path, feed_path: Path, threads: int) -> float:
    """How far loading a graph and running it three times raises the peak resident memory of a new process."""
    feed = dict(np.load(feed_path))
    importlib.import_module("onnxruntime")
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    session = open_session(path, threads)
    for _ in range(3):
        session.run(None, feed)
    growth = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
    return growth * (1 if sys.platform == "darwin" else 1024) / 1e6


def compare(host: nn.Module, inputs: Inputs, dynamo: bool, threads: int, rounds: int) -> list[float]:
    """A row of the table, without its name."""
    patched = copy.deepcopy(host)
    triton_deform.patch(patched)
    feed: dict[str, Any] = {name: tensor.numpy() for name, tensor in inputs.items()}
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch"])
    with tempfile.TemporaryDirectory() as folder:
        paths, peaks = [Path(folder, "host.onnx"), Path(folder, "ours.onnx")], []
        np.savez(feed_path := Path(folder, "feed.npz"), **feed)
        for model, path in zip((host, patched), paths, strict=True):
            with torch.no_grad():
                torch.onnx.export(
                    model, tuple(inputs.values()), path, input_names=list(inputs), dynamo=dynamo, verbose=False
                )
            with ProcessPoolExecutor(1, context) as process:
                peaks.append(process.submit(peak_megabytes, path, feed_path, threads).result())
        sessions = [open_session(path, threads) for path in paths]
    theirs, ours = (session.run(None, feed)[0] for session in sessions)
    before, after = alternate([partial(session.run, None, feed) for session in sessions], rounds, threads)
    return [before, after, before / after, *peaks, float(np.linalg.norm(ours - theirs) / np.linalg.norm(theirs))]


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.onnx_runtime", description=__doc__)
    parser.add_argument("--layers", nargs="+", choices=LAYERS, default=list(LAYERS))
    parser.add_argument("--exporter", choices=("dynamo", "tracing"), default="dynamo", help="tracing is dynamo=False")
    parser.add_argument("--threads", type=int, default=1, help="one is timed in CPU time, and more in wall time")
    parser.add_argument("--rounds", type=int, default=15, help="timed runs of each graph")
    args = parser.parse_args(arguments)
    if min(args.threads, args.rounds) < 1:
        parser.error("--threads and --rounds must be positive")
    if missing := [name for name in ("transformers", "onnxruntime", "onnxscript") if find_spec(name) is None]:
        parser.error(f"this comparison needs: pip install {' '.join(missing)}")
    rows = []
    with mock.patch.dict(os.environ, TRANSFORMERS_DISABLE_TORCH_CHECK="1"):  # The hosts' assertions have no ONNX form.
        for name in args.layers:
            torch.manual_seed(0)
            rows.append([name, *compare(*build(name), args.exporter == "dynamo", args.threads, args.rounds)])
    print(tabulate(rows, HEADERS, tablefmt="github", floatfmt=("", ".1f", ".1f", ".2f", ".0f", ".0f", ".0e")))


if __name__ == "__main__":
    main()
