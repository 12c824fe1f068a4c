"""Named model shapes and realistic, seeded inputs. The tuner, the tests and the benchmarks share them."""

import math
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor

from triton_deform.problem import FUSED, PLAIN, SCA, TSA, Problem, Shapes, Tensors

Pattern = Literal["local", "uniform"]
SEEN = 0.2375  # BEVFormer pads every camera to the busiest one, which sees this part of the queries.
NOISE = 2.0  # pixels, around the initial offsets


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

    @property
    def dense(self) -> bool:
        return self.queries >= 20_000

    def problem(self, dtype: torch.dtype = torch.float32, device: torch.device | str = "cpu") -> Problem:
        """The call with the dtypes that autocast gives: references, locations and weights stay in fp32."""
        wide = torch.promote_types(dtype, torch.float32)
        points = wide if self.operator == PLAIN else dtype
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
            dtypes=(dtype, wide, points, points),
            device=torch.device(device),
            anchors=self.anchors,
            box=self.box,
        )

    def plain(self) -> "Workload":
        """The same layer on the plain operator: views join the batch, and a camera keeps the queries that it sees."""
        queries = math.ceil(self.queries * SEEN) if self.operator == SCA else self.queries
        return replace(self, operator=PLAIN, batch=self.batch * self.views, queries=queries, views=1, box=False)


_DETR = ((100, 167), (50, 84), (25, 42), (13, 21))
_RTDETR = ((80, 80), (40, 40), (20, 20))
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
    )
}
SYNTAX = (
    "a name, or sizes such as B=2,Q=900,M=8,D=32,levels=100x167+50x84,P=4. Only levels is required; Q defaults to the "
    "number of pixels. P=3+6 gives each level its own count, T=2 makes it TSA, N=6,Z=4 makes it SCA, and box=1 uses "
    "boxes"
)


def parse(text: str) -> Workload:
    """Read a workload as `SYNTAX` describes it."""
    if text in WORKLOADS:
        return WORKLOADS[text]
    try:
        fields = dict(item.replace(" ", "").lower().replace("×", "x").split("=") for item in text.split(","))
        shapes = tuple((int(h), int(w)) for h, w in (level.split("x") for level in fields.pop("levels").split("+")))
        points = tuple(map(int, fields.pop("p", "4").split("+")))
        sizes = {name: int(number) for name, number in fields.items()}
    except (KeyError, ValueError):
        raise ValueError(f"cannot read the workload {text!r}. Give {SYNTAX}. Names: {', '.join(WORKLOADS)}") from None
    box = bool(sizes.pop("box", 0))
    operator = TSA if "t" in sizes else SCA if "n" in sizes else FUSED
    known = {"b", "q", "m", "d"} | {TSA: {"t"}, SCA: {"n", "z"}, FUSED: set()}[operator]
    if unknown := sorted(sizes.keys() - known):
        raise ValueError(f"the workload {text!r} cannot have {', '.join(unknown).upper()}. Give {SYNTAX}")
    if min(*sizes.values(), *points, *(side for shape in shapes for side in shape)) < 1:
        raise ValueError(f"every size in the workload {text!r} must be positive")
    if len(points) != 1 and (len(points) != len(shapes) or operator != FUSED):
        raise ValueError(f"P in the workload {text!r} must be one count or, without T and N, one for each level")
    if box and operator == SCA:
        raise ValueError(f"the workload {text!r} cannot have both cameras and boxes")
    return Workload(
        text,
        operator,
        batch=sizes.get("b", 1),
        queries=sizes.get("q", sum(height * width for height, width in shapes)),
        shapes=shapes,
        points=points * (len(shapes) // len(points)),
        heads=sizes.get("m", 8),
        channels=sizes.get("d", 32),
        views=sizes.get("t", sizes.get("n", 1)),
        anchors=sizes.get("z", 4) if operator == SCA else 1,
        box=box,
    )


def initial_offsets(heads: int, points: int, device: torch.device | None = None) -> Tensor:
    """(M, P, 2): each head looks along its own direction, one more pixel for each point."""
    angles = torch.arange(heads, dtype=torch.float32, device=device) * (2 * math.pi / heads)
    directions = torch.stack([angles.cos(), angles.sin()], -1)
    directions = directions / directions.abs().amax(-1, keepdim=True)
    return directions[:, None] * torch.arange(1, points + 1, device=device)[:, None]


def inputs(problem: Problem, pattern: Pattern = "local", seed: int = 0) -> Tensors:
    """Inputs in the operator's own layout. The global random state is left alone.

    "local" is what a model gives: a reference grid or a camera rig, the initial offsets, and noise. "uniform"
    scatters every sample over its whole map.
    """
    assert problem.shapes is not None
    generator = torch.Generator(problem.device).manual_seed(seed)
    like: dict[str, Any] = {"dtype": problem.compute_dtype, "device": problem.device}
    batch, views, queries, levels = problem.batch, problem.views, problem.queries, len(problem.points)

    def draw(*shape: int, uniform: bool = False) -> Tensor:
        return (torch.rand if uniform else torch.randn)(shape, generator=generator, **like)

    visible = None
    if problem.operator == SCA:
        references, visible = _camera_rig(problem)
        references, visible = references.to(**like).repeat(batch, 1, 1, 1, 1), visible.repeat(batch, 1, 1)
    elif problem.anchors > 1:  # SCA on the plain operator: a sample is a camera, with its own queries and then zeros.
        anchors, seen = _camera_rig(replace(problem, views=6, queries=int(queries / SEEN)))
        order = seen.byte().argsort(dim=1, descending=True, stable=True)[:, :queries, None, None]
        rebatched = anchors.where(seen[..., None, None], 0).take_along_dim(order, 1).to(**like)
        references = rebatched[torch.arange(batch, device=problem.device) % 6, None]
    else:
        if queries == problem.pixels or problem.grid:
            grids = problem.shapes if queries == problem.pixels else (problem.grid,)
            centres = torch.cat([_centres(grid, problem.device) for grid in grids]).to(**like)
        else:
            centres = draw(batch, 1, queries, 2, uniform=True)
        centres = centres + 0.01 * draw(batch, views, 1, 2) * (problem.operator == TSA)  # the ego shift
        if problem.box:
            centres = torch.cat([centres, 0.05 + 0.25 * draw(batch, views, queries, 2, uniform=True)], -1)
        references = centres[:, :, :, None].repeat(1, 1, 1, levels, 1)

    level = [level for level, count in enumerate(problem.points) for _ in range(count)]
    source = [p % problem.anchors for count in problem.points for p in range(count)]
    if visible is None and problem.anchors == 1:
        source = level
    origins = references[:, : problem.frames, :, source].transpose(1, 2)[:, :, None]
    pixels = torch.tensor([shape[::-1] for shape in problem.shapes], **like)[level]
    unit = 1 / pixels
    if problem.box:
        unit = origins[..., 2:] * problem.offset_scale / torch.tensor(problem.points, **like)[level, None]
    shape = (batch, queries, problem.heads, problem.frames, problem.samples)
    if pattern == "local":
        start = torch.cat([initial_offsets(problem.heads, count, problem.device) for count in problem.points], 1)
        offsets = draw(*shape, 2).mul_(NOISE).add_(start[:, None])
    elif visible is not None:  # Cameras share the offsets, so they reach out from the middle of each image.
        references = torch.where(visible[..., None, None], 0.5, references)
        offsets = draw(*shape, 2, uniform=True).sub_(0.5).div_(unit)
    else:
        offsets = draw(*shape, 2, uniform=True).sub_(origins[..., :2]).div_(unit)
    logits = draw(*shape)
    value = draw(batch, views, problem.pixels, problem.heads, problem.channels)

    if problem.operator == PLAIN:
        offsets, logits = offsets.mul_(unit).add_(origins[..., :2]), logits.softmax(-1)
    if problem.operator != TSA:
        offsets, logits = offsets[:, :, :, 0], logits[:, :, :, 0]
    if problem.operator in (PLAIN, FUSED):
        value, references = value[:, 0], references[:, 0]
    if len(set(problem.points)) == 1:
        offsets, logits = offsets.unflatten(-2, (levels, -1)), logits.unflatten(-1, (levels, -1))
    dtypes = problem.dtypes
    references_or_none = None if problem.operator == PLAIN else references.to(dtypes[1])
    return Tensors(value.to(dtypes[0]), references_or_none, offsets.to(dtypes[2]), logits.to(dtypes[3]), visible)


def arguments(problem: Problem, tensors: Tensors) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Arguments for the public operator: `getattr(triton_deform, problem.operator)(*args, **options)`."""
    shapes = problem.shapes if tensors.shapes is None else tensors.shapes
    given = (tensors.value, shapes, tensors.references, tensors.visible, tensors.offsets, tensors.logits)
    options: dict[str, Any] = {}
    if len(set(problem.points)) > 1:
        options["points_per_level"] = problem.points
    if problem.discrete:
        options["sampling"] = "discrete"
    if problem.offset_scale != 0.5:
        options["offset_scale"] = problem.offset_scale
    if problem.grid:
        options["query_grid"] = problem.grid
    if tensors.starts is not None:
        options["level_start_index"] = tensors.starts
    return tuple(item for item in given if item is not None), options


def _centres(grid: tuple[int, ...], device: torch.device) -> Tensor:
    """The (x, y) of each pixel's centre, (H·W, 2)."""
    y, x = ((torch.arange(side, device=device) + 0.5) / side for side in grid)
    return torch.stack(torch.meshgrid(x, y, indexing="xy"), -1).flatten(0, 1)


def _camera_rig(problem: Problem) -> tuple[Tensor, Tensor]:
    """Pillars on a 102 m grid, seen by a ring of cameras that overlap by a tenth: (N, Q, Z, 2) and (N, Q)."""
    side, device = math.isqrt(problem.queries - 1) + 1, problem.device
    ground = (_centres(problem.grid or (side, side), device)[: problem.queries] - 0.5) * 102.4
    heights = (torch.arange(problem.anchors, device=device) + 0.5) / problem.anchors * 8 - 5
    yaw = torch.arange(problem.views, device=device)[:, None] * (2 * math.pi / problem.views)
    depth = (ground[:, 0] * yaw.cos() + ground[:, 1] * yaw.sin())[..., None]
    right = (ground[:, 0] * yaw.sin() - ground[:, 1] * yaw.cos())[..., None]
    scale = 0.5 / math.tan(min(1.1 * math.pi / problem.views, 1.2)) / depth.clamp(min=1e-5)
    points = torch.stack(torch.broadcast_tensors(0.5 + right * scale, 0.5 - heights * scale * 16 / 9), -1)
    return points, (((points > 0) & (points < 1)).all(-1) & (depth > 1e-5)).any(-1)
