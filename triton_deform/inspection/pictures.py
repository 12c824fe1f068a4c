"""A picture of where one query looks."""

from typing import TYPE_CHECKING, Any

import torch

from triton_deform.inspection.sampling import Call

if TYPE_CHECKING:
    from matplotlib.axes import Axes

LEVEL_COLOURS = ("#ffd60a", "#00e5ff", "#ff4fd8", "#76ff03", "#ff9100")
OUTLINE: dict[str, Any] = {"edgecolors": "black", "linewidths": 0.5}
LARGEST_DOT = 160  # points², for the heaviest sample


def draw_sampling(
    call: Call,
    query: int,
    background: Any = None,
    *,
    sample: int = 0,
    view: int | None = None,
    axes: "Axes | None" = None,
) -> "Axes":
    """Draw a query's references in red, and its samples with a colour for each level and an area for each weight.

    Args:
        call: from `record_sampling`.
        background: what the maps cover, padding included: an image (H, W, 3), or a map (H, W) such as the BEV grid.
            It may be a tensor or anything that `imshow` takes. Without it, the first level's pixels are the axes.
        sample: the index in the batch.
        view: a camera, or a frame of the queue. By default the first that sees the query.
        axes: to draw on. By default a new figure's, which `axes.figure.savefig(path)` saves.
    """
    from matplotlib.figure import Figure
    from matplotlib.patches import Rectangle

    views = call.views(query, sample)
    if not views:
        raise ValueError(f"no camera sees query {query} of sample {sample}")
    points = call.points(query, sample, views[0] if view is None else view)
    if background is None:
        assert call.problem.shapes is not None
        background = torch.zeros(call.problem.shapes[0])
    if isinstance(background, torch.Tensor):
        background = (background.float() if background.is_floating_point() else background).numpy(force=True)
    axes = axes or Figure(layout="constrained").subplots()
    height, width = axes.imshow(background, cmap="gray").get_size()
    size = torch.tensor([width, height])

    areas = points.weights.abs() * (LARGEST_DOT / points.weights.abs().max())
    for level in points.levels.unique().tolist():
        own, colour = points.levels == level, LEVEL_COLOURS[level % len(LEVEL_COLOURS)]
        x, y = (points.locations[:, own].flatten(0, 1) * size - 0.5).T.tolist()  # Pixel centres are whole numbers.
        axes.scatter(x, y, areas[:, own].flatten().tolist(), colour, label=f"level {level}", **OUTLINE)
    if len(points.references):
        centres = points.references[:, :2] * size - 0.5
        axes.plot(*centres.T.tolist(), "+", color="red", markersize=14, markeredgewidth=2, label="reference")
        if points.references.shape[1] == 4:
            box = points.references[0, 2:] * size
            axes.add_patch(Rectangle(tuple((centres[0] - box / 2).tolist()), *box.tolist(), fill=False, color="red"))
    axes.set(xlim=(-0.5, width - 0.5), ylim=(height - 0.5, -0.5), title=f"{call.module}, query {query}")
    return axes
