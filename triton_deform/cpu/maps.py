"""Which sampler reads a call's maps. The thresholds come from timings on a CPU, and depend only on the call's sizes."""

from triton_deform.cpu.grids import GridSampler
from triton_deform.cpu.passes import Passes
from triton_deform.cpu.sampler import Sampler
from triton_deform.cpu.sparse import SparseSampler
from triton_deform.cpu.tables import TableSampler
from triton_deform.problem import Problem

SPARSE = 8  # From this many pixels for each sample on, copying the sampled rows is cheaper than copying the maps.
SMALL_WORK = 2**17  # sampled channels. Up to here, the number of operations matters more than their speed.
SMALL_VALUE = 2**18  # elements. Up to here, a copy of the value or of its gradient is cheap.
NARROW = 8  # channels. Up to here, finding a row costs more than reading it.


def choose(problem: Problem, backward: bool) -> type[Sampler]:
    planes, samples = problem.batch * problem.views * problem.heads, problem.queries * problem.samples
    sparse = problem.pixels >= SPARSE * samples
    # A fresh convolution samples whole pixels, where `grid_sample`'s rounding would choose the side of the gradient.
    if problem.device.type == "cpu" and not problem.discrete and not (backward and problem.window is not None):
        # `grid_sample` reads one sample's maps in place. Several are copied, and so is its gradient.
        in_place = not backward and planes == problem.heads and problem.dtypes[0] == problem.compute_dtype
        cheap_value = in_place or planes * problem.pixels * problem.channels <= SMALL_VALUE
        small = planes * samples * problem.channels <= SMALL_WORK
        if (cheap_value and (small or sparse)) or (problem.channels <= NARROW and not sparse):
            return GridSampler
    return SparseSampler if sparse else TableSampler


class PassesBySampler:
    """A call's passes, with whichever sampler suits the whole call or a part of it."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.known: dict[type[Sampler], Passes] = {}

    def choose(self, sizes: Problem, backward: bool) -> Passes:
        sampler = choose(sizes, backward)
        if sampler not in self.known:
            self.known[sampler] = Passes(sampler(self.problem))
        return self.known[sampler]
