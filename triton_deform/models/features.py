"""From a batch of images to one sequence of tokens over all levels."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import timm
import torch
import torch.nn.functional as F
from timm.layers import freeze_batch_norm_2d
from torch import Tensor, nn

from triton_deform.checks import expect
from triton_deform.geometry import pixel_centres
from triton_deform.models.config import NORM_GROUPS, DetectorConfig
from triton_deform.models.position import SinePositionEmbedding


class Memory(NamedTuple):
    """What queries attend to."""

    tokens: Tensor  # (B, S, C)
    position: Tensor  # (B, S, C)
    padding: Tensor  # (B, S)
    shapes: list[tuple[int, int]]
    valid_ratios: Tensor  # (B, L, 2): the share of each level's width and height that is not padding

    def centres(self) -> list[Tensor]:
        """For each level, its tokens' positions in the unpadded image, (B, H·W, 2)."""
        ratios = self.valid_ratios
        return [pixel_centres(*shape, ratios) / ratios[:, None, level] for level, shape in enumerate(self.shapes)]

    def on_levels(self, references: Tensor) -> Tensor:
        """Points or boxes (B, Q, 2 or 4) of the unpadded image, on each padded level: (B, Q, L, 2 or 4)."""
        return references[:, :, None] * self.valid_ratios.tile(references.shape[-1] // 2)[:, None]


def pad_images(images: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Images (3, h, w) of any sizes as a batch (B, 3, H, W) and its mask (B, H, W), true for padding."""
    if len(images) == 0:
        raise ValueError("images must hold at least one image")
    for index, image in enumerate(images):
        expect(f"images[{index}]", image, [("", 3), ("H",), ("W",)])
    height, width = (max(image.shape[axis] for image in images) for axis in (1, 2))
    margins = [(0, width - image.shape[2], 0, height - image.shape[1]) for image in images]
    batch = [F.pad(image, margin) for image, margin in zip(images, margins, strict=True)]
    inside = [F.pad(torch.ones_like(image[0]), margin) for image, margin in zip(images, margins, strict=True)]
    return torch.stack(batch), torch.stack(inside) == 0


class Features(nn.Module):
    def __init__(self, config: DetectorConfig, pretrained: bool) -> None:
        super().__init__()
        backbone: Any = timm.create_model(config.backbone, pretrained, features_only=True, out_indices=config.stages)
        channels = backbone.feature_info.channels()
        self.backbone = freeze_batch_norm_2d(backbone) if config.frozen_norm else backbone
        convolutions = [nn.Conv2d(count, config.width, 1) for count in channels]
        for extra in range(config.levels - len(channels)):
            convolutions.append(nn.Conv2d(config.width if extra else channels[-1], config.width, 3, 2, 1))
        self.projections = nn.ModuleList(
            nn.Sequential(convolution, nn.GroupNorm(NORM_GROUPS, config.width) if config.deformable else nn.Identity())
            for convolution in convolutions
        )
        self.position = SinePositionEmbedding(config.width // 2, normalize=True, offset=0.5 * config.deformable)
        self.level_embedding = nn.Parameter(torch.randn(config.levels, config.width)) if config.deformable else None

    def forward(self, images: Tensor, padding: Tensor | None) -> Memory:
        padding = _checked_padding(images, padding)
        stages = self.backbone(images)
        maps: list[Tensor] = []
        for level, projection in enumerate(self.projections):
            maps.append(projection(maps[-1] if level > len(stages) else stages[min(level, len(stages) - 1)]))
        shapes = [(level.shape[2], level.shape[3]) for level in maps]
        masks = [F.interpolate(padding[:, None].float(), shape)[:, 0].bool() for shape in shapes]
        positions = [self.position(mask).to(images.dtype) for mask in masks]
        if self.level_embedding is not None:
            positions = [p + own[:, None, None] for p, own in zip(positions, self.level_embedding, strict=True)]
        ratios = [torch.stack([(~mask[:, 0]).float().mean(1), (~mask[:, :, 0]).float().mean(1)], -1) for mask in masks]
        tokens, position, padding = (torch.cat([m.flatten(-2) for m in each], -1) for each in (maps, positions, masks))
        return Memory(tokens.mT.contiguous(), position.mT.contiguous(), padding, shapes, torch.stack(ratios, 1))


def _checked_padding(images: Tensor, padding: Tensor | None) -> Tensor:
    batch, _, height, width = expect("images", images, [("B",), ("", 3), ("H",), ("W",)]).shape
    if padding is None:
        return images.new_zeros(batch, height, width, dtype=torch.bool)
    expect("padding", padding, [("B", batch), ("H", height), ("W", width)], (torch.bool,), images.device)
    margins = padding[:, :, :1].cummax(1).values | padding[:, :1].cummax(2).values
    if ((padding != margins) | padding[:, :1, :1]).any():
        raise ValueError("padding must be false on each image and true only to the right of it and below it")
    return padding
