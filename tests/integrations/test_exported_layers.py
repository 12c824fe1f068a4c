"""A patched layer that is exported on one sample stays right on several."""

import copy

import pytest
import torch

from tests import export_cases
from tests.integrations import hosts
from triton_deform import patch


class Positional(torch.nn.Module):
    def __init__(self, layer, names):
        super().__init__()
        self.layer, self.names = layer, names

    def forward(self, *tensors):
        return self.layer(**dict(zip(self.names, tensors, strict=True)))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("build", [hosts.Temporal, hosts.Spatial])
def test_bevformers_coupling_of_samples_survives_a_trace_of_one(build):
    host = build().eval()
    one, three = (hosts.arguments(host, batch) for batch in (1, 3))
    names = [name for name in one if (name, build) != ("value", hosts.Temporal)]
    model = Positional(copy.deepcopy(host), names)
    patch(model)
    trace = export_cases.traced(model, tuple(one[name] for name in names))
    torch.testing.assert_close(trace(*(three[name] for name in names)), host(**{name: three[name] for name in names}))
