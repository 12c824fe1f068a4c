"""DDP, FSDP and activation checkpointing give a single process's gradients. `torchrun` runs this file as a script."""

import copy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import triton_deform
from tests.integrations import forks, hosts
from tests.integrations.hosts import CAMERAS, HEADS, LEVELS, PIXELS, POINTS, TABLES, WIDTH

RANKS = 2


class Model(nn.Module):
    """Our three layers two fused ones, a fork that gets only its sampler, and one that is left to `enable`."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.reentrant = None  # no checkpointing
        self.temporal = triton_deform.nn.TemporalSelfAttention(WIDTH, HEADS, LEVELS, POINTS, dropout=0)
        self.spatial = triton_deform.nn.SpatialCrossAttention(WIDTH, CAMERAS, HEADS, LEVELS, POINTS, dropout=0)
        self.detr = triton_deform.nn.MSDeformAttn(WIDTH, LEVELS, HEADS, POINTS)
        self.host_spatial, self.host_detr = hosts.Spatial().eval(), hosts.MSDeformAttn()
        self.fork = forks.ThroughStaticMethod()
        triton_deform.patch(self)
        self.unpatched = hosts.RtDetr()
        for parameter in self.double().parameters():
            nn.init.normal_(parameter, std=0.3)

    def forward(self, query, references, maps, anchors, mask):
        queue = references.repeat_interleave(2, 0)
        cameras = {"reference_points_cam": anchors, "bev_mask": mask, **TABLES}
        steps = [
            lambda x: self.temporal(x, reference_points=queue, **TABLES),
            lambda x: self.spatial(x, maps, maps, **cameras),
            lambda x: self.host_spatial(x, maps, maps, **cameras),
            lambda x: x + self.detr(x, references, x, *TABLES.values()),
            lambda x: x + self.host_detr(x, references, x, *TABLES.values()),
            lambda x: x + self.fork(x, references, x, *TABLES.values()),
            lambda x: x + self.unpatched(x, references, x, TABLES["spatial_shapes"].tolist()),
        ]
        for step in steps:
            query = step(query) if self.reentrant is None else checkpoint(step, query, use_reentrant=self.reentrant)
        return query.square().mean()


def sample_of(rank):
    """No camera sees any query of rank 1."""
    torch.manual_seed(rank + 1)
    sizes = (1, PIXELS, WIDTH), (1, PIXELS, LEVELS, 2), (CAMERAS, PIXELS, 1, WIDTH), (CAMERAS, 1, PIXELS, 2, 2)
    query, *others = (torch.rand(size, dtype=torch.float64) for size in sizes)
    return query.requires_grad_(), *others, torch.rand(sizes[3][:4]) > (1.0 if rank == 1 else 0.7)


def gradients(model, ranks):
    for rank in ranks:
        (model(*sample_of(rank)) / len(ranks)).backward()
    return [parameter.grad for parameter in model.parameters()]


def test_every_parameter_gets_a_gradient_when_no_camera_sees_a_query():
    assert all(grad is not None and grad.isfinite().all() for grad in gradients(Model(), [1]))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(reentrant):
    model = Model()
    expected = gradients(copy.deepcopy(model), [0, 1])
    model.reentrant = reentrant
    torch.testing.assert_close(gradients(model, [0, 1]), expected)


@pytest.mark.skipif(sys.platform != "linux", reason="the loopback interface is named for Linux")
def test_ddp_and_fsdp_under_torchrun(monkeypatch):
    """The ranks go through `run`, which switches the one layer that is not patched."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    launch = [
        "--nproc-per-node",
        str(RANKS),
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
        "--local-addr=127.0.0.1",
    ]
    command = [sys.executable, "-m", "torch.distributed.run", *launch, "-m", "triton_deform", "run"]
    command += ["-m", "tests.test_distributed"]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("triton_deform switched tests.integrations.hosts.RtDetr: fused") == RANKS
    assert done.stdout.count("matched") == RANKS * 6


def main():
    from torch.distributed.fsdp import fully_shard

    dist.init_process_group("gloo")
    mesh, rank = dist.init_device_mesh("cpu", (RANKS,)), dist.get_rank()
    expected = gradients(Model(), range(RANKS))
    for reentrant in (None, False, True):
        replicated, sharded = Model(), Model()
        replicated.reentrant = sharded.reentrant = reentrant
        ddp = nn.parallel.DistributedDataParallel(replicated)
        for _ in range(2):  # DDP reports a parameter without a gradient at the next step.
            ddp.zero_grad()
            torch.testing.assert_close(gradients(ddp, [rank]), expected)
        print(f"rank {rank}: DDP matched, {reentrant=}")
        for module in (*sharded.children(), sharded):
            fully_shard(module, mesh=mesh)
        torch.testing.assert_close([grad.full_tensor() for grad in gradients(sharded, [rank])], expected)
        print(f"rank {rank}: FSDP matched, {reentrant=}")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
