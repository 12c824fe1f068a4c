import pytest
import torch

from triton_deform.models import Target, pad_images


@pytest.fixture
def batch():
    """Two images of different sizes, so that each is padded along one axis."""
    return pad_images([torch.randn(3, 64, 70), torch.randn(3, 45, 96)])


@pytest.fixture
def make_targets():
    def make(*counts):
        boxes = [torch.cat([0.2 + 0.6 * torch.rand(n, 2), 0.1 + 0.3 * torch.rand(n, 2)], 1) for n in counts]
        return [Target(torch.randint(3, (len(each),)), each) for each in boxes]

    return make


@pytest.fixture
def shake():
    """Fresh heads and offset layers are zero, which would hide most mistakes."""

    @torch.no_grad()
    def add_noise(model):
        for name, parameter in model.named_parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.02 if "backbone" in name else 0.1)
        return model

    return add_noise
