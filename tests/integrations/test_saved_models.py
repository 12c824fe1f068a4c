"""Layers that were patched and pickled by commit f75718d, each with a call, its output and the operator that it ran."""

from functools import partial
from pathlib import Path

import pytest
import torch

from tests.integrations import forks, hosts
from triton_deform import unpatch
from triton_deform.integrations.switching import restore
from triton_deform.problem import FUSED, PLAIN


@pytest.mark.parametrize("name", ["stand_ins", "transformers"])
def test_they_load_and_run_switched(name):
    if name == "transformers":
        pytest.importorskip("transformers")
    cases = torch.load(Path(__file__).parent / "data" / f"patched_{name}_f75718d.pt", weights_only=False)
    assert len(cases) == 6
    for label, (layer, arguments, expected, operator) in cases.items():
        output, operators = hosts.record_operators(partial(layer, **arguments))
        assert operators == [FUSED if label == "uneven" else operator]  # Unequal points per level are fused now.
        torch.testing.assert_close(output[0] if name == "transformers" else output, expected)
        assert unpatch(layer)


def test_a_saved_layer_is_proved_again():
    """That commit fused this fork, wrongly."""
    host = forks.AboveBatchFour()
    layer, arguments = restore(type(host), "deformable_detr"), hosts.arguments(host, batch=5)
    layer.__setstate__(dict(vars(host)))
    output, operators = hosts.record_operators(partial(layer, **arguments))
    assert operators == [PLAIN]
    torch.testing.assert_close(output, host(**arguments))
