"""Train a small BEV encoder to mark the cells that hold an object, on generated six-camera drives."""

import argparse
from collections.abc import Sequence
from itertools import product

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bench.training import loop
from bench.training.backends import backend_named
from bench.training.camera_scenes import GRID, Drives, camera_matrices
from triton_deform.functional import Backend
from triton_deform.models import BevEncoder, BevFrame

HELD_OUT_DRIVES, HELD_OUT_FRAMES = 8, 24
WIDTH = 32


class OccupancyModel(nn.Module):
    def __init__(self, backend: Backend = "auto") -> None:
        super().__init__()
        self.cameras = nn.Buffer(camera_matrices())
        self.backbone = nn.Sequential(
            nn.Conv2d(3, 16, 4, 2, 1), nn.ReLU(), nn.Conv2d(16, WIDTH, 4, 2, 1), nn.BatchNorm2d(WIDTH)
        )
        self.encoder = BevEncoder(GRID, WIDTH, levels=1, heads=2, layers=2, dropout=0.0, backend=backend)
        self.head = nn.Linear(WIDTH, 1)
        nn.init.constant_(self.head.bias, -3)  # Few cells are occupied.

    def forward(
        self, images: Tensor, pose: Tensor, previous: BevFrame | None, reset: Tensor
    ) -> tuple[Tensor, BevFrame]:
        """Each cell's logit (B, Q), and the frame to pass on."""
        features = self.backbone(images.flatten(0, 1)).unflatten(0, images.shape[:2])
        frame = self.encoder([features], self.cameras.expand(len(images), -1, -1, -1), pose, previous, reset)
        return self.head(frame.bev)[..., 0], frame


def evaluate(model: OccupancyModel) -> dict[str, float]:
    """The IoU of marked and occupied cells: as trained, with no history, and with a history that is not aligned."""
    drives = Drives(HELD_OUT_DRIVES, torch.Generator().manual_seed(loop.HELD_OUT_SEED))
    frames = [[part.to(model.cameras.device) for part in drives.next_frame()] for _ in range(HELD_OUT_FRAMES)]

    def iou(history: bool, moving: bool) -> float:
        previous, both, either = None, 0, 0
        for images, pose, reset, occupied in frames:
            logits, previous = model(images, pose * moving, previous if history else None, reset)
            both, either = both + int(((logits > 0) & occupied).sum()), either + int(((logits > 0) | occupied).sum())
        return both / either

    return {"IoU": iou(True, True), "IoU_no_history": iou(False, True), "IoU_not_aligned": iou(True, False)}


def run(backend: str, seed: int, options: argparse.Namespace) -> list[loop.Row]:
    torch.manual_seed(seed)
    drives, previous = Drives(options.batch, torch.Generator().manual_seed(seed)), None

    def next_loss() -> tuple[Tensor, Tensor]:
        nonlocal previous
        images, pose, reset, occupied = (part.to(options.device) for part in drives.next_frame())
        logits, previous = model(images, pose, previous, reset)
        loss = F.binary_cross_entropy_with_logits(logits, occupied.float())
        return loss, loss

    with backend_named(backend) as chosen:
        model = OccupancyModel(chosen).to(options.device)
        return loop.train(model, next_loss, lambda: evaluate(model), ("bev", backend, seed), options)


def main(arguments: Sequence[str] | None = None) -> None:
    options = loop.parser(__doc__, steps=1500, batch=8, name="training_bev").parse_args(arguments)
    loop.report([row for each in product(options.backend, options.seed) for row in run(*each, options)], options)


if __name__ == "__main__":
    main()
