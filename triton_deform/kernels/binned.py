"""The binned value gradient on the host: which samples are sorted together, their memory, and the launches."""

from collections.abc import Iterator

import torch
from torch import Tensor

from triton_deform.kernels.arguments import Inputs, Sizes, pack
from triton_deform.kernels.carries import CarrySpec, carry_kernel
from triton_deform.kernels.cell_sort import Part, Scratch, sort_kernel
from triton_deform.kernels.cell_walk import Carries, Sorted, walk_kernel
from triton_deform.kernels.config import Config, power_of_two
from triton_deform.kernels.launch import Launch
from triton_deform.kernels.signature import Signature
from triton_deform.problem import Needs, Problem, Tensors

CAMERAS_BINNED = 1.25  # for each query, on average. Any more go to direct atomics, except in deterministic mode.
SMALLEST_PART = 2**19  # samples. A smaller part would leave much of a GPU idle.
LARGEST_PART = 2**24  # samples or cells, unless one head in one plane has more
MOST_PARTS = 4  # that a call is cut into only to save memory
INDEX_LIMIT = 2**31 - 2**20  # A part's samples and cells are counted in int32.
CARRY_SPAN = 64
CARRY_BYTES = 2**26  # that the carries of a part's small maps may always take

_SORT = Config(queries=128, warps=4, band=4)
_WALK = Config(warps=4, chunks=2)
_CARRY = Config(warps=4)


def _cells(problem: Problem) -> int:
    """At least as many cells as one head has in one plane."""
    if problem.shapes is None:
        return 2 * (problem.pixels + len(problem.points))  # Maps of one line have the most.
    return sum((height + 1) * (width + 1) for height, width in problem.shapes)


def _packs_cameras(problem: Problem, deterministic: bool) -> bool:
    """Whether only visible (camera, query) pairs get room. The host cannot know their number without waiting."""
    return problem.traits.views == "cameras" and not deterministic and problem.views > CAMERAS_BINNED


def _slots(problem: Problem, planes: int, deterministic: bool) -> int:
    if _packs_cameras(problem, deterministic):
        return int(CAMERAS_BINNED * problem.batch * problem.queries)
    return planes * problem.queries


def can_bin(problem: Problem, deterministic: bool) -> bool:
    """Whether the smallest possible part can be counted in int32."""
    planes = problem.batch * problem.views if _packs_cameras(problem, deterministic) else 1
    return max(_slots(problem, planes, deterministic) * problem.samples, planes * _cells(problem)) < INDEX_LIMIT


def _part_size(problem: Problem, needs: Needs, deterministic: bool) -> tuple[int, int]:
    """The heads and planes of a part.

    Its scratch memory should fit where the other gradients will be, since those are allocated after it is freed.
    """
    planes, real = problem.batch * problem.views, problem.compute_dtype.itemsize
    value_size, _, offset_size, logit_size = (dtype.itemsize for dtype in problem.dtypes)
    samples = _slots(problem, planes, deterministic) * problem.heads * problem.samples
    cells = planes * problem.heads * _cells(problem)
    scratch = samples * (4 * real + (44 if deterministic else 4)) + 4 * cells

    values = planes * problem.pixels * problem.heads * problem.channels
    points = problem.batch * problem.frames * problem.queries * problem.heads * problem.samples
    if problem.traits.locations == "shared":
        points, offset_size = points * problem.views, 0
    later = points * (2 * offset_size * needs.offsets + logit_size * needs.logits) + values * value_size * (
        value_size < real
    )
    smallest = SMALLEST_PART * (2 if deterministic else 1)  # A part then takes three times the launches.
    room = 1 + later + (later + values * real) // 10
    parts = max(1, min(-(-scratch // room), MOST_PARTS, samples // smallest), -(-max(samples, cells) // LARGEST_PART))
    if deterministic:  # Even the smallest map has a whole program's carries.
        carries = planes * problem.heads * len(problem.points) * 4 * real * max(1024, 4 * problem.channels)
        parts = max(parts, carries // max(room, CARRY_BYTES))
    if parts <= problem.heads or _packs_cameras(problem, deterministic):
        return -(-problem.heads // parts), planes
    return 1, max(1, planes * problem.heads // parts)


def _ranges(count: int, size: int) -> Iterator[range]:
    return (range(first, min(first + size, count)) for first in range(0, count, size))


class _PartLaunches:
    """The launches that sort one part and add it to the gradient."""

    def __init__(self, signature: Signature, heads: range, planes: range, walk: int, deterministic: bool) -> None:
        problem, self.deterministic = signature.problem, deterministic
        pyramids, cells, slots = len(heads) * len(planes), _cells(problem), _slots(problem, len(planes), deterministic)
        self.counters, self.samples = 1 + pyramids * cells, len(heads) * slots * problem.samples
        self.record_type = torch.int64 if problem.compute_dtype == torch.float64 else torch.int32

        spec = signature.spec(_SORT, backward=True)._replace(threads=_SORT.queries)
        grid = (pyramids * -(-problem.queries // spec.threads), 1)
        self.count, self.place = (Launch(sort_kernel, grid, _SORT, spec) for _ in range(2))

        # The walk is short of registers, not of cache banks. With `line_heads` this large, all teams take their chunks
        # in one order, and a row's chunks share one address.
        threads = 32 * _WALK.warps
        spec = signature.spec(_WALK, backward=True, atomics=True)._replace(threads=threads, line_heads=threads)
        teams = spec.threads // spec.lanes
        walk_programs = -(-problem.queries * max(problem.points) // (teams * walk))
        programs = pyramids * spec.levels * walk_programs
        self.walk = Launch(walk_kernel, (programs, spec.sweeps), _WALK, spec)
        part = Part(heads.start, planes.start, len(planes), cells, slots, walk, walk_programs)
        self.part = Part._make(map(pack, part))

        if deterministic:
            corners, self.teams = 1 if problem.discrete else 4, programs * teams
            self.carries_shape = (corners, self.teams, problem.channels)
            carry = CarrySpec(problem.channels, 16, min(power_of_two(problem.channels), 64), CARRY_SPAN)
            blocks, sweeps = -(-self.teams // carry.block_teams), -(-problem.channels // carry.block_channels)
            self.merge = Launch(carry_kernel, (corners * blocks, sweeps), _CARRY, carry)
            self.add = Launch(carry_kernel, (min(corners, 2) * blocks, sweeps), _CARRY, carry)

    def __call__(
        self, inputs: Inputs, sizes: Sizes, slots: Tensor | None, grad_out: Tensor, grad_value: Tensor
    ) -> None:
        sorting = (inputs._replace(value=None), sizes, self.part)
        walking = (Inputs(None, None, None, None, None, inputs.shapes, inputs.starts), sizes, self.part)
        counts = grad_value.new_zeros(self.counters, dtype=torch.int32)
        numbers = counts.new_empty(self.samples)  # ranks or keys
        records = counts.new_empty((self.samples, 4), dtype=self.record_type)
        if not self.deterministic:
            self.count(*sorting, Scratch(counts, None, numbers, None, None, slots))
            bounds = counts.cumsum_(0, dtype=torch.int32)
            self.place(*sorting, Scratch(None, bounds, numbers, None, records, slots))
            self.walk(*walking, Sorted(records, bounds, None), grad_out, grad_value, Carries(None, None))
            return
        self.count(*sorting, Scratch(counts, None, None, numbers, records, None))
        samples = Sorted(records, counts.cumsum_(0, dtype=torch.int32), numbers.sort(stable=True).indices)
        rows = counts.new_full(self.carries_shape[:2], -1, dtype=torch.int64)
        carries = Carries(rows, grad_value.new_empty(self.carries_shape))
        self.walk(*walking, samples, grad_out, grad_value, carries)
        self.merge(carries, self.teams, 0, None)
        for first_corner in range(0, len(rows), 2):
            self.add(carries, self.teams, first_corner, grad_value)


class BinnedScatter:
    """Adds the value gradient to a zeroed buffer. Nothing here waits for the GPU."""

    def __init__(self, signature: Signature, config: Config, needs: Needs, deterministic: bool) -> None:
        problem, self.arguments = signature.problem, signature.arguments
        if not can_bin(problem, deterministic):
            raise ValueError(
                f"in deterministic mode, Q·ΣP and 2·S must be below {INDEX_LIMIT}, got Q = {problem.queries}, "
                f"ΣP = {problem.samples} and S = {problem.pixels}: split the call"
            )
        heads, planes = _part_size(problem, needs, deterministic)
        self.parts = [
            _PartLaunches(signature, own_heads, own_planes, config.block, deterministic)
            for own_heads in _ranges(problem.heads, heads)
            for own_planes in _ranges(problem.batch * problem.views, planes)
        ]
        self.overflows, self.slots = _packs_cameras(problem, deterministic), _slots(problem, planes, deterministic)

    def __call__(self, tensors: Tensors, grad_out: Tensor, grad_value: Tensor) -> Tensor | None:
        """Returns flags for the visible (B, N, Q) that found no room, if there can be any."""
        arguments = self.arguments(tensors)
        visible = tensors.visible.flatten() if self.overflows and tensors.visible is not None else None
        slots = None if visible is None else visible.cumsum(0, dtype=torch.int32)
        for part in self.parts:
            part(*arguments, slots, grad_out, grad_value)
        return None if visible is None or slots is None else visible & (slots > self.slots)
