"""Train small detectors on generated shapes and score them on held-out images. It also runs under torchrun."""

import argparse
import os
from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path

import torch
import torch.distributed as dist
from matplotlib.collections import PathCollection
from matplotlib.figure import Figure
from torch import Tensor, nn

from bench.training import loop, shape_images
from bench.training.backends import backend_named
from triton_deform.functional import Backend
from triton_deform.inspection import draw_sampling, record_sampling
from triton_deform.models import (
    VARIANTS,
    Detector,
    DetectorConfig,
    Target,
    Weights,
    detect,
    set_loss,
)

HELD_OUT = 256  # images


def small(variant: str, backend: Backend = "auto") -> DetectorConfig:
    """A variant with under 0.4 M parameters. DETR reads the map at stride 8, and the others also those at 16 and 32."""
    config = VARIANTS[variant]
    return replace(
        config,
        classes=len(shape_images.CLASSES),
        num_queries=16,
        denoising_groups=min(config.denoising_groups, 3),
        backbone="test_resnet",
        stages=(2,),
        levels=3 if config.deformable else 1,
        width=64,
        heads=4,
        feed_forward=128,
        encoder_layers=1,
        decoder_layers=3,
        dropout=0.0,
        backend=backend,
    )


@torch.no_grad()
def save_picture(detector: Detector, path: Path) -> None:
    """Where the most confident query looks in each decoder layer, on a held-out image with many objects."""
    images, targets = held_out()
    image = images[max(range(len(images)), key=lambda index: len(targets[index].labels))]
    with record_sampling(detector.eval()) as calls:
        scores = detector(image[None].to(next(detector.parameters()).device)).final.scores()
    calls = [call for call in calls if call.module.startswith("decoder")]
    figure = Figure((3 * len(calls), 3.8), layout="constrained")
    for layer, (axes, call) in enumerate(zip(figure.subplots(1, len(calls)), calls, strict=True), 1):
        draw_sampling(call, int(scores[0].amax(1).argmax()), image.permute(1, 2, 0).clamp(0, 1), axes=axes)
        axes.set(title=f"decoder layer {layer}", xticks=[], yticks=[])
    legend = figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    for handle in legend.legend_handles:
        if isinstance(handle, PathCollection):
            handle.set_sizes([60])
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)


def held_out() -> tuple[Tensor, list[Target]]:
    return shape_images.generate(HELD_OUT, torch.Generator().manual_seed(loop.HELD_OUT_SEED))


def run(variant: str, backend: str, seed: int, options: argparse.Namespace) -> list[loop.Row]:
    distributed = dist.is_initialized()
    rank = dist.get_rank() if distributed else 0
    torch.manual_seed(seed + rank * 2**32)
    data = torch.Generator().manual_seed(seed + rank * 2**32)

    def next_loss() -> tuple[Tensor, Tensor]:
        images, targets = shape_images.generate(options.batch, data)
        output = model(images.to(options.device), targets=targets)
        losses = set_loss(output, targets, Weights(classes=2), distributed=distributed)
        return torch.stack(list(losses.values())).sum(), losses["final"]

    def evaluate() -> dict[str, float]:
        images, targets = held_out()
        found = [
            detections
            for batch in images.to(options.device).split(32)
            for detections in detect(detector(batch).final, [batch.shape[2:]] * len(batch), threshold=0, limit=20)
        ]
        return shape_images.average_precision(found, targets)

    with backend_named(backend) as chosen:
        detector = Detector(small(variant, chosen)).to(options.device)
        model = nn.parallel.DistributedDataParallel(detector) if distributed else detector
        rows = loop.train(model, next_loss, evaluate, (variant, backend, seed), options, lead=rank == 0)
    if options.picture and rank == 0:
        save_picture(detector, options.picture)
    return rows


def main(arguments: Sequence[str] | None = None) -> None:
    parser = loop.parser(__doc__, steps=1000, batch=16, name="training_detector")
    parser.add_argument("--variant", nargs="+", default=["deformable"], choices=VARIANTS, help="the models to train")
    parser.add_argument("--picture", type=Path, help="a PNG file for where the last trained model looks")
    options = parser.parse_args(arguments)
    if options.picture and "detr" in options.variant:
        parser.error("--picture needs deformable attention, which the variant detr does not have")
    if dist.is_torchelastic_launched():
        if options.device == "cuda":
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        dist.init_process_group(dist.get_default_backend_for_device(options.device))
    rows = [row for each in product(options.variant, options.backend, options.seed) for row in run(*each, options)]
    if rows:
        loop.report(rows, options)
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
