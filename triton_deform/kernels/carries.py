"""Deterministic mode: adding the sums that teams still hold at the end of their walks, in a fixed order.

During the walks, a pixel's zeroed row gets at most two sums: one from the line of cells above it and one from the line
below. Their order cannot matter, since a + b = b + a. Every other sum is a carry. The carries of one corner that belong
to one row are those of consecutive teams, and the first of these teams adds them up.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from triton_deform.kernels.cell_walk import Carries


class CarrySpec(NamedTuple):
    channels: int
    block_teams: int
    block_channels: int
    span: int  # A first launch sums within spans of this many teams, so that a very full cell makes no long chain.


@triton.jit(do_not_specialize=["teams", "first_corner"])
def carry_kernel(carries: Carries, teams: int, first_corner: int, grad_value: tl.tensor, spec: tl.constexpr) -> None:
    """Without `grad_value`, sum within spans in place. With it, sum across spans and add the result.

    The corners of a launch that adds must share no row: both top ones, or both low ones.
    """
    WITHIN_SPANS: tl.constexpr = grad_value is None
    blocks = tl.cdiv(teams, spec.block_teams)
    first = (first_corner + tl.program_id(0) // blocks).to(tl.int64) * teams
    team = tl.program_id(0) % blocks * spec.block_teams + tl.arange(0, spec.block_teams)
    channels = tl.program_id(1) * spec.block_channels + tl.arange(0, spec.block_channels)[None, :]
    rows, sums, in_row = carries.rows + first, carries.sums + first * spec.channels + channels, channels < spec.channels

    # Find the teams that lead a run.
    row = tl.load(rows + team, team < teams, other=-1)
    leads = tl.load(rows + team - 1, (team > 0) & (team < teams), other=-1) != row
    if WITHIN_SPANS:
        leads |= team % spec.span == 0
        other, step, stop = team + 1, 1, tl.minimum((team // spec.span + 1) * spec.span, teams)
    else:
        other, step, stop = (team // spec.span + 1) * spec.span, spec.span, teams
    leads &= row >= 0
    follows = tl.load(rows + other, leads & (other < stop), other=-2) == row
    if WITHIN_SPANS:
        leads &= follows  # A run of one team is in its place already.

    # Add up each run in order.
    own = sums + team.to(tl.int64)[:, None] * spec.channels
    total = tl.load(own, leads[:, None] & in_row, other=0)
    while tl.max(follows.to(tl.int32)) > 0:
        total += tl.load(sums + other.to(tl.int64)[:, None] * spec.channels, follows[:, None] & in_row, other=0)
        other += step
        follows = tl.load(rows + other, follows & (other < stop), other=-2) == row
    if WITHIN_SPANS:
        tl.store(own, total, leads[:, None] & in_row)
    else:
        tl.atomic_add(
            grad_value + row[:, None] * spec.channels + channels, total, leads[:, None] & in_row, sem="relaxed"
        )
