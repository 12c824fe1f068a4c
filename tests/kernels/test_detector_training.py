"""The main job on compiled kernels: on a GPU, or in a simulator of one."""

import contextlib

import pytest
import torch
import triton

from bench import train_detector
from bench.training import shape_images
from tests.helpers import DEVICE
from triton_deform import tuning
from triton_deform.models import Detector, Target, set_loss

pytestmark = pytest.mark.skipif(triton.knobs.runtime.interpret, reason="takes too long in the interpreter")


def losses(backend, steps=6):
    torch.manual_seed(0)
    model = Detector(train_detector.small("refine", backend)).to(DEVICE)
    for name, parameter in model.named_parameters():
        if name.endswith("sampling_offsets.bias"):  # The location gradient jumps at pixel centres, where it starts.
            parameter.data += 0.3 * torch.rand_like(parameter)
    images, targets = shape_images.generate(4, torch.Generator().manual_seed(0))
    targets = [Target(*(tensor.to(DEVICE) for tensor in target)) for target in targets]
    optimiser, found = torch.optim.SGD(model.parameters(), 2e-3), []
    for _ in range(steps):
        loss = sum(set_loss(model(images.to(DEVICE), targets=targets), targets).values())
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        found.append(loss.item())
    return found, {name: p.grad for name, p in model.named_parameters() if "value_proj.weight" in name}


@pytest.mark.parametrize("algorithm", ["heuristic", "binned"])
def test_a_detectors_losses_follow_the_pytorch_backends(algorithm):
    forced = tuning.override(backward=tuning.Config(algorithm="binned"))
    with torch.backends.cudnn.flags(allow_tf32=False), forced if algorithm == "binned" else contextlib.nullcontext():
        (found, grads), (expected, expected_grads) = losses("triton"), losses("torch")
    assert found == pytest.approx(expected, rel=1e-3) and found[-1] < 0.95 * found[0]
    assert grads and all((grads[n] - grad).norm() < 0.02 * grad.norm() for n, grad in expected_grads.items())
