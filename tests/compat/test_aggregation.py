"""`deformable_aggregation_ext`."""

import importlib

import pytest
import torch

from tests.compat.calls import PIXELS, SHAPES, STARTS, differentiate, memory, observed, random
from tests.integrations.hosts import sample
from triton_deform import compat, enable, tuning
from triton_deform.compat import aggregation
from triton_deform.compat.aggregation import deformable_aggregation_backward, deformable_aggregation_forward

CAMERAS = 2
TABLES = SHAPES.repeat(CAMERAS, 1, 1).int(), torch.stack([STARTS, STARTS + PIXELS]).int()


@pytest.fixture
def inputs():
    return random(2, CAMERAS * PIXELS, 6), 1.4 * random(2, 3, 2, CAMERAS, 2) - 0.2, random(2, 3, 2, CAMERAS, 2, 2)


def oracle(features, locations, weights):
    seen = ((locations > 0) & (locations < 1)).all(-1)
    weights = (weights * seen[..., None, None]).permute(3, 0, 1, 5, 4, 2)
    locations = locations.movedim(3, 0)[:, :, :, None, None].expand(*weights.shape, 2)
    values = features.unflatten(2, (2, -1)).split(PIXELS, 1)
    return sum(sample(value, SHAPES, *points) for value, *points in zip(values, locations, weights, strict=True))


@pytest.mark.parametrize("layout", ["v3", "v2"])
def test_both_layouts(layout, inputs, backend, package):
    package("sparse4d_ops", "deformable_aggregation_ext")
    extension = importlib.import_module("sparse4d_ops").extension
    tables, function = TABLES, oracle
    if layout == "v2":
        inputs = inputs[0].unflatten(1, (CAMERAS, PIXELS)), inputs[1].flatten(1, 2), inputs[2].flatten(1, 2)
        tables = SHAPES.int(), STARTS.int()

        def function(features, locations, weights):
            return oracle(features.flatten(1, 2), locations[:, :, None], weights[:, :, None])

    expected, grad, grads = differentiate(function, *inputs)
    arguments, buffers = (inputs[0], *tables, *inputs[1:]), [torch.zeros_like(tensor) for tensor in inputs]
    torch.testing.assert_close(extension.deformable_aggregation_forward(*arguments), expected)
    _, [only] = observed(lambda: extension.deformable_aggregation_backward(*arguments, grad, *buffers))
    torch.testing.assert_close(buffers, grads)
    assert memory(only.tensors.value, only.tensors.offsets, only.tensors.logits) == memory(*inputs)


BUFFERS = {
    "dense": torch.ones_like,
    "transposed": lambda features: torch.ones_like(features.mT.contiguous()).mT,
    "misaligned": lambda features: features.new_ones(1 + features.numel())[1:].view_as(features),
    "narrower": lambda features: torch.ones_like(features, dtype=torch.float32),
}


@pytest.mark.parametrize("kind", BUFFERS)
def test_the_features_gradient_is_added_to_its_buffer(kind, inputs, backend):
    _, grad, (by_features, *expected) = differentiate(oracle, *inputs)
    total, *others = BUFFERS[kind](inputs[0]), *map(torch.zeros_like, inputs[1:])
    deformable_aggregation_backward(inputs[0], *TABLES, *inputs[1:], grad, total, *others)
    torch.testing.assert_close([total, *others], [(1 + by_features).to(total.dtype), *expected])


@pytest.mark.parametrize("algorithm", ["direct", "binned"])
def test_the_kernels_hold_no_second_gradient_of_the_features(algorithm, inputs, monkeypatch):
    pytest.importorskip("triton")
    enable(backend="triton")
    _, grad, expected = differentiate(oracle, *inputs)
    buffers, sizes, new_zeros = [torch.zeros_like(tensor) for tensor in inputs], [], torch.Tensor.new_zeros

    def counted(*arguments, **options):
        sizes.append((zeros := new_zeros(*arguments, **options)).numel())
        return zeros

    monkeypatch.setattr(torch.Tensor, "new_zeros", counted)
    with tuning.override(backward=tuning.Config(algorithm=algorithm)):
        deformable_aggregation_backward(inputs[0], *TABLES, *inputs[1:], grad, *buffers)
    torch.testing.assert_close(buffers, expected)
    assert sizes and inputs[0].numel() not in sizes


def test_a_wrong_buffer_leaves_the_others_alone(inputs, backend):
    buffers = [torch.zeros_like(tensor) for tensor in (*inputs[:2], inputs[1])]
    with pytest.raises(ValueError, match="grad_weights must have shape"):
        deformable_aggregation_backward(inputs[0], *TABLES, *inputs[1:], random(2, 3, 6), *buffers)
    assert not any(buffer.any() for buffer in buffers)


def test_other_ways_to_import_it(package):
    package("sparsedrive_ops", "deformable_aggregation_with_depth_ext")
    compat.install()
    alone = importlib.import_module("deformable_aggregation_ext")
    assert alone.deformable_aggregation_forward is deformable_aggregation_forward
    with pytest.raises(NotImplementedError, match="needs a compiled deformable_aggregation_with_depth_ext"):
        importlib.import_module("sparsedrive_ops").extension.deformable_aggregation_with_depth_forward()


@pytest.mark.parametrize("level", [(3, 4), (5, 3)], ids=["as many pixels", "more pixels"])
def test_cameras_with_different_level_shapes_are_refused(level, inputs):
    deformable_aggregation_forward(inputs[0], *TABLES, *inputs[1:])
    shapes = TABLES[0].cpu().clone()
    shapes[1, 0] = torch.tensor(level)
    features = random(2, int(shapes.prod(-1).sum()), 6)
    with pytest.raises(ValueError, match=r"different level shapes .* camera 0 \[\(4, 3\), \(2, 3\)\] and camera 1"):
        deformable_aggregation_forward(features, shapes, TABLES[1].cpu(), *inputs[1:])


def test_bad_input(inputs):
    (features, locations, weights), (shapes, starts) = inputs, (table.cpu() for table in TABLES)
    with pytest.raises(ValueError, match=r"must be the running sum of H·W, \[0, 12, 18, 30\], got \[0, 12, 0, 12\]"):
        deformable_aggregation_forward(features, shapes, starts[:1].repeat(2, 1), locations, weights)
    with pytest.raises(ValueError, match=r"spatial_shape must have shape \(N, L, 2\)"):
        deformable_aggregation_forward(features, shapes[0], starts, locations, weights)
    with pytest.raises(ValueError, match="groups of weights must divide the 5 channels"):
        deformable_aggregation_forward(features[..., :5], shapes, starts, locations, weights)


def test_later_calls_do_not_read_tables_on_a_device(inputs, monkeypatch):
    """Reading a meta tensor raises an error."""
    monkeypatch.setattr(aggregation, "_checked_kinds", {(torch.device("meta"), CAMERAS, 2)})
    features, *rest = (tensor.to("meta") for tensor in (inputs[0], *TABLES, *inputs[1:]))
    assert deformable_aggregation_forward(features, *rest).shape == (2, 3, 6)


@pytest.mark.parametrize("table", [0, 1], ids=["shapes", "starts"])
def test_tables_that_are_not_read_are_still_compared(table, inputs, monkeypatch):
    monkeypatch.setattr(aggregation.passes, "is_recorded", lambda tensor: True)
    tables = [each.cpu() for each in TABLES]
    torch.testing.assert_close(deformable_aggregation_forward(inputs[0], *tables, *inputs[1:]), oracle(*inputs))
    tables[table] = torch.stack([tables[table][0], tables[table][1].flip(-1)])
    with pytest.raises(ValueError, match=r"got \[1, 13\]"):  # On a GPU, the kernel answers such starts with NaN.
        deformable_aggregation_forward(inputs[0], *tables, *inputs[1:])


def test_a_hosts_function_in_a_compiled_model(inputs):
    class Function(torch.autograd.Function):
        @staticmethod
        def forward(ctx, features, locations, weights):
            ctx.save_for_backward(features, locations, weights)
            return deformable_aggregation_forward(features, *TABLES, locations, weights)

        @staticmethod
        def backward(ctx, grad):
            features, *points = ctx.saved_tensors
            buffers = [torch.zeros_like(tensor) for tensor in (features, *points)]
            deformable_aggregation_backward(features, *TABLES, *points, grad, *buffers)
            return tuple(buffers)

    compiled = torch.compile(lambda *tensors: Function.apply(*tensors), backend="aot_eager")
    torch.testing.assert_close(differentiate(compiled, *inputs), differentiate(oracle, *inputs))


@pytest.mark.gpu
def test_a_warm_call_does_not_wait_for_the_gpu(inputs):
    arguments, grad = (inputs[0], *TABLES, *inputs[1:]), random(2, 3, 6)
    unequal = torch.stack([TABLES[0][0], TABLES[0][1].flip(-1)])
    try:
        for mode in ("default", "error"):
            torch.cuda.set_sync_debug_mode(mode)
            deformable_aggregation_forward(*arguments)
            deformable_aggregation_backward(*arguments, grad, *map(torch.zeros_like, inputs))
        spoilt = deformable_aggregation_forward(inputs[0], unequal, *arguments[2:])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert spoilt.isnan().all()
