"""Small tools for values that live in registers. A run is a tuple of tensors that each hold one scalar a thread."""

import triton
import triton.language as tl

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
MOST_HALVINGS = tl.constexpr(3)  # An access of 16 bytes holds at most eight numbers.


@triton.jit
def widen(x: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    """Convert to the type of the sums."""
    if x.dtype == tl.bfloat16 and spec.real == tl.float32:
        # As integer work, this is one instruction for each number instead of one and a half.
        return (x.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    else:
        return x.to(spec.real)


@triton.jit
def narrow(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    if DTYPE == tl.bfloat16:
        x = x.to(tl.float32)
        if INTERPRETED:  # The interpreter cuts bits off where a GPU rounds.
            x = tl.where(x == x, (x.to(tl.int32, bitcast=True) + 0x8000).to(tl.float32, bitcast=True), x)
    return x.to(DTYPE)


@triton.jit
def load_run(pointers: tl.tensor, COUNT: tl.constexpr, mask: tl.tensor = None) -> tl.tuple:
    """COUNT consecutive scalars for each thread, in loads of up to 16 bytes. Masked threads get any values."""
    WIDEST: tl.constexpr = 128 // pointers.dtype.element_ty.primitive_bitwidth
    WIDTH: tl.constexpr = COUNT if COUNT < WIDEST else WIDEST
    if mask is not None:
        mask = mask[:, None]
    run = ()
    for first in tl.static_range(0, COUNT, WIDTH):
        run = run + _unstack(tl.load(pointers[:, None] + first + tl.arange(0, WIDTH)[None, :], mask))
    return run


@triton.jit
def load_reals(pointers: tl.tensor, COUNT: tl.constexpr, spec: tl.constexpr) -> tl.tuple:
    """`load_run`, in the type of the sums."""
    run, reals = load_run(pointers, COUNT), ()
    for index in tl.static_range(COUNT):
        reals = reals + (widen(run[index], spec),)
    return reals


@triton.jit
def _unstack(x: tl.tensor) -> tl.tuple:
    """[threads, width] as a run, by halving it until one column is left."""
    pieces = (x,)
    for halving in tl.static_range(MOST_HALVINGS):
        if x.shape[1] >> halving > 1:
            halves = ()
            for index in tl.static_range(len(pieces)):
                pair = tl.reshape(pieces[index], (x.shape[0], 2, x.shape[1] >> (halving + 1)))
                low, high = tl.split(tl.permute(pair, (0, 2, 1)))
                halves = halves + (low, high)
            pieces = halves
    run = ()
    for index in tl.static_range(len(pieces)):
        run = run + (tl.reshape(pieces[index], (x.shape[0],)),)
    return run


@triton.jit
def store_run(pointers: tl.tensor, run: tl.tuple, mask: tl.tensor) -> None:
    """The reverse of `load_run`."""
    WIDEST: tl.constexpr = 128 // pointers.dtype.element_ty.primitive_bitwidth
    WIDTH: tl.constexpr = len(run) if len(run) < WIDEST else WIDEST
    for first in tl.static_range(0, len(run), WIDTH):
        part = narrow(_stack(run, first, WIDTH), pointers.dtype.element_ty)
        tl.store(pointers[:, None] + first + tl.arange(0, WIDTH)[None, :], part, mask[:, None])


@triton.jit
def _stack(run: tl.tuple, FIRST: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    """The reverse of `_unstack`, for a slice of a run."""
    pieces = ()
    for index in tl.static_range(FIRST, FIRST + WIDTH):
        pieces = pieces + (run[index][:, None],)
    for doubling in tl.static_range(MOST_HALVINGS):
        if len(pieces) > 1:
            wholes = ()
            for index in tl.static_range(0, len(pieces), 2):
                pair = tl.permute(tl.join(pieces[index], pieces[index + 1]), (0, 2, 1))
                wholes = wholes + (tl.reshape(pair, (pair.shape[0], 2 << doubling)),)
            pieces = wholes
    return pieces[0]


@triton.jit
def repeated(x: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    copies = ()
    for _copy in tl.static_range(COUNT):
        copies = copies + (x,)
    return copies


@triton.jit
def added(xs: tl.tuple, ys: tl.tuple) -> tl.tuple:
    sums = ()
    for index in tl.static_range(len(xs)):
        sums = sums + (xs[index] + ys[index],)
    return sums
