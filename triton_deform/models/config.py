"""The options of the detector, and the published models as settings of them."""

from dataclasses import dataclass, replace
from typing import Literal

from triton_deform.functional import Backend

NORM_GROUPS = 32


@dataclass(frozen=True)
class DetectorConfig:
    """The defaults are Deformable DETR on a ResNet-50."""

    classes: int = 91
    deformable: bool = True  # Otherwise DETR: dense attention, one level, and a "no object" class.
    queries: Literal["learned", "anchors", "proposals"] = "learned"
    num_queries: int = 300
    refine: bool = False  # Each decoder layer starts from the boxes of the one before, and has its own heads.
    denoising_groups: int = 0
    label_noise: float = 0.2  # the chance that a denoising query gets a random label
    box_noise: float = 0.4  # the largest change of a denoising box's size, as a share of it

    backbone: str = "resnet50"  # a name in timm
    stages: tuple[int, ...] = (2, 3, 4)  # the backbone's outputs to use
    frozen_norm: bool = False  # Batch norms keep their statistics and scales. For pretrained weights.
    levels: int = 4  # Strided convolutions add those that the stages do not give.

    width: int = 256
    heads: int = 8
    points: int = 4
    feed_forward: int = 1024
    encoder_layers: int = 6
    decoder_layers: int = 6
    dropout: float = 0.1
    backend: Backend = "auto"

    def __post_init__(self) -> None:
        for name in ("classes", "num_queries", "width", "heads", "points", "feed_forward", "decoder_layers"):
            if getattr(self, name) < 1:
                raise ValueError(f"{name} must be positive, got {getattr(self, name)}")
        for name in ("encoder_layers", "denoising_groups"):
            if getattr(self, name) < 0:
                raise ValueError(f"{name} cannot be negative, got {getattr(self, name)}")
        for name in ("label_noise", "box_noise", "dropout"):
            if not 0 <= getattr(self, name) <= 1:
                raise ValueError(f"{name} must be between 0 and 1, got {getattr(self, name)}")
        if self.queries not in ("learned", "anchors", "proposals"):
            raise ValueError(f"queries must be 'learned', 'anchors' or 'proposals', got {self.queries!r}")
        if self.width % self.heads or self.width % NORM_GROUPS:
            raise ValueError(f"width must be a multiple of {NORM_GROUPS} and of heads={self.heads}, got {self.width}")
        if not 1 <= len(self.stages) <= self.levels:
            raise ValueError(f"stages must name 1 to levels={self.levels} outputs of the backbone, got {self.stages}")
        if not self.deformable and (self.levels > 1 or self.refine):
            raise ValueError("deformable=False is plain DETR, which needs levels=1 and refine=False")
        if self.queries != "learned" and not self.refine:
            raise ValueError(f"queries={self.queries!r} needs refine=True")
        if self.denoising_groups and self.queries != "anchors":
            raise ValueError(f"denoising_groups needs queries='anchors', got {self.queries!r}")


_REFINED = DetectorConfig(refine=True)
VARIANTS = {
    "detr": DetectorConfig(deformable=False, num_queries=100, stages=(4,), levels=1, feed_forward=2048),
    "deformable": DetectorConfig(),
    "refine": _REFINED,
    "two-stage": replace(_REFINED, queries="proposals"),
    "dab": replace(_REFINED, queries="anchors"),
    "dn": replace(_REFINED, queries="anchors", denoising_groups=5),
}
