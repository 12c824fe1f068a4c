"""Workloads as text."""

from triton_deform.checks import check_levels, check_limits
from triton_deform.problem import AGGREGATION, DCN, FUSED, SCA, TSA, Problem, Window
from triton_deform.workloads.sizes import WORKLOADS, Workload, convolution

MAX_SIZE = 2**16  # for the sizes that the operators do not limit, where a larger number can only be a slip
# Each operator's own sizes. The first is the one that chooses it.
_LETTERS = {
    DCN: ("window", "stride"),
    AGGREGATION: ("shared", "n", "q"),
    TSA: ("t", "q"),
    SCA: ("n", "z", "q"),
    FUSED: ("q",),
}
SYNTAX = (
    "a name, or sizes such as B=2,Q=900,M=8,D=32,levels=100x167+50x84,P=4. Only levels is required; Q defaults to the "
    "number of pixels. P=3+6 gives each level its own count, T=2 makes it TSA, N=6,Z=4 makes it SCA, box=1 uses "
    "boxes, and discrete=1 samples single pixels. N=6,shared=1 makes it deformable_aggregation, and window=3 makes it "
    "dcn, with an optional stride=2"
)


def parse(text: str) -> Workload:
    """Read a workload as `SYNTAX` describes it. Case and spaces do not matter."""
    if (named := WORKLOADS.get(text.strip().lower())) is not None:
        return named
    name = "".join(text.split()).replace("×", "x")
    try:
        fields = dict(item.split("=") for item in name.lower().split(","))
        shapes = tuple((int(h), int(w)) for h, w in (level.split("x") for level in fields.pop("levels").split("+")))
        points = tuple(map(int, fields.pop("p", "4").split("+")))
        sizes = {letter: int(number) for letter, number in fields.items()}
    except (KeyError, ValueError):
        raise ValueError(f"cannot read the workload {text!r}. Give {SYNTAX}. Names: {', '.join(WORKLOADS)}") from None
    box, discrete = bool(sizes.pop("box", 0)), bool(sizes.pop("discrete", 0))
    operator = next((operator for operator, (mark, *_) in _LETTERS.items() if mark in sizes), FUSED)
    if unknown := sorted(sizes.keys() - {"b", "m", "d", *_LETTERS[operator]}):
        raise ValueError(f"the workload {text!r} cannot have {', '.join(unknown).upper()}. Give {SYNTAX}")
    if min(*sizes.values(), *points, *(side for shape in shapes for side in shape)) < 1:
        raise ValueError(f"every size in the workload {text!r} must be positive")
    if len(points) != 1 and (len(points) != len(shapes) or operator != FUSED):
        raise ValueError(f"P in the workload {text!r} must be one count or, without T and N, one for each level")
    if box and operator not in (FUSED, TSA):
        raise ValueError(f"the workload {text!r} cannot have boxes together with cameras or a window")
    if operator == DCN and len(shapes) > 1:
        raise ValueError(f"the workload {text!r} must have one level, since it has a window")
    if discrete and operator != FUSED:
        raise ValueError(f"the workload {text!r} cannot have discrete sampling together with T or N")
    workload = Workload(
        name,
        operator,
        batch=sizes.get("b", 1),
        queries=sizes.get("q", sum(height * width for height, width in shapes)),
        shapes=shapes,
        points=points * (len(shapes) // len(points)),
        heads=sizes.get("m", 8),
        channels=sizes.get("d", 32),
        views=sizes.get("t", sizes.get("n", 1)),
        anchors={SCA: sizes.get("z", 4), AGGREGATION: points[0]}.get(operator, 1),
        box=box,
        discrete=discrete,
    )
    if operator == DCN:
        side, stride = sizes["window"], sizes.get("stride", 1)
        window = Window(side, side, stride, stride, side // 2, side // 2, 1, 1)
        workload = convolution(name, workload.batch, shapes[0], workload.heads, workload.channels, window)
    try:
        _check_size(workload)
    except ValueError as error:
        raise ValueError(f"the workload {text!r} is too large: {error}") from None
    return workload


def _check_size(workload: Workload) -> None:
    """Refuse sizes past the limits before any input of that size is made."""
    problem = workload.problem()
    check_levels(workload.shapes, None, problem.pixels)
    check_limits(problem)
    sizes = {
        "M": workload.heads,
        "D": workload.channels,
        "P": problem.samples,
        "T": problem.frames,
        "Z": workload.anchors,
    }
    for letter, size in sizes.items():
        if size > MAX_SIZE:
            summed = ", summed over the levels," * (letter == "P")
            raise ValueError(f"{letter}{summed} must be at most {MAX_SIZE}, got {size}")


def spell(problem: Problem) -> str:
    """A call's sizes, as `parse` reads them."""
    assert problem.shapes is not None
    views = {
        TSA: {"T": problem.views},
        SCA: {"N": problem.views, "Z": problem.anchors},
        AGGREGATION: {"N": problem.views, "shared": 1},
    }.get(problem.operator, {})
    fields = {
        "B": problem.batch,
        **views,
        "Q": problem.queries,
        "M": problem.heads,
        "D": problem.channels,
        "levels": "+".join(f"{height}x{width}" for height, width in problem.shapes),
        "P": "+".join(map(str, problem.points if len(set(problem.points)) > 1 else problem.points[:1])),
        "box": int(problem.box),
        "discrete": int(problem.discrete),
    }
    if problem.window is not None:
        fields |= {"Q": 0, "P": 0, "window": problem.window.width, "stride": problem.window.stride_x}
    return ",".join(f"{name}={size}" for name, size in fields.items() if size)
