"""The sizes of a layer, and those of well-known models by name."""

import math
from dataclasses import dataclass, replace

import torch

from triton_deform.problem import AGGREGATION, DCN, FUSED, PLAIN, SCA, TRAITS, TSA, Problem, Shapes, Window

SEEN = 0.2375  # BEVFormer pads every camera to the busiest one, which sees this part of the queries.


@dataclass(frozen=True)
class Workload:
    """The sizes of one layer. `operator` is the fused operator that serves it."""

    name: str
    operator: str
    batch: int
    queries: int
    shapes: Shapes
    points: tuple[int, ...]  # for each level
    heads: int = 8
    channels: int = 32
    views: int = 1
    anchors: int = 1
    box: bool = False
    discrete: bool = False
    offset_scale: float = 0.5
    window: Window | None = None

    @property
    def dense(self) -> bool:
        """Whether it is one of the large attention layers that the headline figures are about."""
        return self.queries >= 20_000 and self.window is None

    def problem(self, dtype: torch.dtype = torch.float32, device: torch.device | str = "cpu") -> Problem:
        """The call with the dtypes that autocast gives: references, locations and weights stay in fp32."""
        wide = torch.promote_types(dtype, torch.float32)
        points = wide if TRAITS[self.operator].locations in ("given", "shared") else dtype
        return Problem(
            operator=self.operator,
            batch=self.batch,
            views=self.views,
            queries=self.queries,
            heads=self.heads,
            channels=self.channels,
            pixels=sum(height * width for height, width in self.shapes),
            points=self.points,
            shapes=self.shapes,
            dtypes=(dtype, wide if self.window is None else points, points, points),
            device=torch.device(device),
            anchors=self.anchors,
            box=self.box,
            discrete=self.discrete,
            offset_scale=self.offset_scale,
            grid=() if self.window is None else self.window.output_sides(*self.shapes[0]),
            window=self.window,
        )

    def plain(self) -> "Workload":
        """The same layer on the plain operator: views join the batch, and a camera keeps the queries that it sees."""
        plain = replace(self, operator=PLAIN, batch=self.batch * self.views, views=1, box=False, window=None)
        if TRAITS[self.operator].views == "cameras":
            return replace(plain, queries=math.ceil(self.queries * SEEN))
        return replace(plain, anchors=1, offset_scale=self.offset_scale if self.window is None else 0.5)


def convolution(name: str, batch: int, shape: tuple[int, int], heads: int, channels: int, window: Window) -> Workload:
    lines, columns = window.output_sides(*shape)
    sizes = (batch, lines * columns, (shape,), (window.taps,), heads, channels)
    return Workload(name, DCN, *sizes, offset_scale=1.0, window=window)


_DETR = ((100, 167), (50, 84), (25, 42), (13, 21))
_RTDETR = ((80, 80), (40, 40), (20, 20))
_SPARSE4D = ((64, 176), (32, 88), (16, 44), (8, 22))
_3X3 = Window(3, 3, 1, 1, 1, 1, 1, 1)
WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("tsa-base", TSA, 1, 40_000, ((200, 200),), (4,), views=2),
        Workload("tsa-maptr", TSA, 4, 20_000, ((200, 100),), (4,), views=2),
        Workload("tsa-tiny", TSA, 1, 2_500, ((50, 50),), (4,), views=2),
        Workload("sca-base", SCA, 1, 40_000, ((116, 200), (58, 100), (29, 50), (15, 25)), (8,) * 4, views=6, anchors=4),
        Workload("sca-tiny", SCA, 1, 2_500, ((15, 25),), (8,), views=6, anchors=4),
        Workload("detr-encoder", FUSED, 2, 22_223, _DETR, (4,) * 4),
        Workload("dino5-encoder", FUSED, 1, 89_023, ((200, 334), *_DETR), (4,) * 5),
        Workload("mask2former", FUSED, 2, 21_504, ((32, 32), (64, 64), (128, 128)), (4,) * 3),
        Workload("vit-adapter", FUSED, 2, 5_376, ((32, 32),), (4,), heads=12),
        Workload("detr-decoder", FUSED, 2, 900, _DETR, (4,) * 4, box=True),
        Workload("rtdetr-decoder", FUSED, 4, 300, _RTDETR, (4,) * 3, box=True),
        Workload("dfine-decoder", FUSED, 8, 500, _RTDETR, (3, 6, 3), box=True),
        Workload("rfdetr-decoder", FUSED, 4, 3_900, ((36, 36),), (2,), heads=16, channels=16, box=True),
        Workload("sparse4d", AGGREGATION, 6, 900, _SPARSE4D, (13,) * 4, views=6, anchors=13),
        convolution("internimage-stage1", 64, (56, 56), 4, 16, _3X3),
        convolution("internimage-stage3", 64, (14, 14), 16, 16, _3X3),
        convolution("internimage-detection", 2, (200, 336), 7, 16, _3X3),
    )
}
