"""A config changes speed, never the result."""

import pytest
import torch

from tests.helpers import assert_right, make
from triton_deform import tuning, workloads
from triton_deform.problem import FORWARD, TRAINING, Pass
from triton_deform.tuning import candidates

BACKWARD = Pass(True, TRAINING)


def listed(pass_):
    """Every candidate for a dense call and a decoder's, in a first-use search and in a wide one."""
    problems = [workloads.WORKLOADS[name].plain().problem() for name in ("detr-encoder", "rtdetr-decoder")]
    return list(dict.fromkeys(config for p in problems for config in candidates.candidates(p, pass_, wide=True)))


@pytest.mark.parametrize("config", listed(FORWARD), ids=str)
def test_every_forward_candidate(config):
    with tuning.override(forward=config):
        assert_right(*make("levels=3x2+1x2,M=2,D=32,P=2"), "triton", needs=(False,) * 4)


# Warps mean nothing to the interpreter, and a GPU has the time for all.
@pytest.mark.parametrize(
    "config",
    {
        (c if torch.cuda.is_available() else (c.queries, c.heads, c.chunks, c.band, c.algorithm, c.block)): c
        for c in listed(BACKWARD)
    }.values(),
    ids=str,
)
def test_every_backward_candidate(config):
    with tuning.override(backward=config):
        assert_right(*make("levels=3x2,M=2,D=32,P=1"), "triton")


@pytest.mark.parametrize("band", [2, 8])
@pytest.mark.parametrize(
    ("text", "grid"),
    [
        ("levels=9x5+3x4+1x2,M=1,D=4,P=1", ()),
        ("Q=55,levels=3x4,M=1,D=4,P=2", (11, 5)),
        ("N=2,Z=1,Q=49,levels=3x4,M=1,D=4,P=1", ()),
    ],
)
def test_patches_of_queries_cover_ragged_grids(text, grid, band):
    config = tuning.Config(queries=32, warps=1, band=band)
    with tuning.override(config, config):
        assert_right(*make(text, grid=grid), "triton")


@pytest.mark.parametrize(
    "text",
    [
        "T=2,Q=3,levels=3x4+2x2,M=2,D=24,P=4",
        "N=3,Z=3,Q=4,levels=3x4+2x2,M=2,D=16,P=4",
        "Q=3,levels=3x4+2x2+4x1,M=6,D=16,P=3+6+3,box=1",
        "Q=3,levels=3x4,M=7,D=8,P=2",  # Each query has a spare head.
    ],
)
def test_split_points_and_chunked_rows(text):
    config = tuning.Config(queries=4, heads=4, warps=2, chunks=2, split=4)
    with tuning.override(config, config):
        assert_right(*make(text), "triton")


def test_an_oversized_config_is_lowered():
    with tuning.override(forward=tuning.Config(queries=1024, heads=8, split=4)):
        assert_right(*make("Q=2,levels=2x2,M=8,D=128"), "triton", needs=(False,) * 4)
