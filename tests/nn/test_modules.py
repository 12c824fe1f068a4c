"""The modules against their definition, written out step by step on the reference sampler."""

import copy
import math
import pickle

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from tests.helpers import DEVICE
from triton_deform import reference
from triton_deform.nn import MSDeformAttn, SpatialCrossAttention, TemporalSelfAttention

C, M, P, N, Z = 12, 3, 4, 3, 2
each = pytest.mark.parametrize("kind", ["msda", "tsa", "sca"])


def build(kind, batch=2, height=3, width=5, dtype=torch.float32, **options):
    """A module with random weights, since the initial zeros hide layout mistakes, and its arguments."""
    shapes = [(height, width)] if kind == "tsa" else [(height, width), (2, 2)]
    pixels = sum(h * w for h, w in shapes)
    queries = pixels if kind == "tsa" else height + 4
    arguments = {"query": torch.randn(batch, queries, C)}
    if kind == "msda":
        module = MSDeformAttn(C, 2, M, P, **options)
        arguments |= {
            "reference_points": torch.rand(batch, queries, 2, 2),
            "input_flatten": torch.randn(batch, pixels, C),
            "input_spatial_shapes": shapes,
            "input_padding_mask": torch.rand(batch, pixels) < 0.2,
        }
    elif kind == "tsa":
        module = TemporalSelfAttention(C, M, 1, P, dropout=0, **options)
        arguments |= {
            "value": torch.randn(2 * batch, pixels, C),
            "reference_points": torch.rand(2 * batch, queries, 1, 2),
        }
    else:
        module = SpatialCrossAttention(C, N, M, 2, P, dropout=0, **options)
        arguments |= {
            "value": torch.randn(N, pixels, batch, C),
            "reference_points_cam": torch.rand(N, batch, queries, Z, 2),
            "bev_mask": torch.rand(N, batch, queries, Z) < 0.3,
        }
    if kind != "msda":
        arguments |= {"query_pos": torch.randn(batch, queries, C), "spatial_shapes": shapes}
    for parameter in module.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    return module.to(DEVICE, dtype), cast(arguments, dtype)


def cast(arguments, dtype):
    def convert(item):
        if not isinstance(item, torch.Tensor):
            return item
        return item.to(DEVICE, dtype if item.is_floating_point() else None)

    return {name: convert(item) for name, item in arguments.items()}


def sample(value, shapes, references, offsets, logits):
    """One sample, frame or camera. References are (Q, 1, L or 1, P or 1, 2)."""
    sizes = torch.tensor(shapes, device=DEVICE).flip(1)[:, None]
    locations = references + offsets.reshape(len(offsets), M, len(shapes), P, 2) / sizes
    weights = logits.reshape(1, len(logits), M, -1).softmax(-1)
    return reference.sample(
        value.view(1, -1, M, C // M), shapes, locations.flatten(2, 3)[None], weights, [P] * len(shapes)
    )[0]


def definition(kind, module, b, query, query_pos=None, value=None, spatial_shapes=None, **given):
    if kind == "msda":
        value = module.value_proj(given["input_flatten"][b]) * ~given["input_padding_mask"][b, :, None]
        points = module.sampling_offsets(query[b]), module.attention_weights(query[b])
        references = given["reference_points"][b, :, None, :, None]
        return module.output_proj(sample(value, given["input_spatial_shapes"], references, *points))
    if kind == "tsa":
        queue = [query[b]] * 2 if value is None else value[2 * b : 2 * b + 2]
        both = torch.cat([queue[0], query[b] + query_pos[b]], -1)
        offsets, logits = (
            layer(both).view(len(both), M, 2, -1) for layer in (module.sampling_offsets, module.attention_weights)
        )
        references = given["reference_points"][2 * b : 2 * b + 2, :, None, :, None]
        frames = [
            sample(module.value_proj(queue[t]), spatial_shapes, references[t], offsets[:, :, t], logits[:, :, t])
            for t in (0, 1)
        ]
        return module.output_proj(sum(frames) / 2) + query[b]
    inner, seen = module.deformable_attention, given["bev_mask"][:, b].any(-1, keepdim=True)
    points = inner.sampling_offsets(query[b] + query_pos[b]), inner.attention_weights(query[b] + query_pos[b])
    anchors = given["reference_points_cam"][:, b, :, None, None].repeat(1, 1, 1, 1, P // Z, 1)
    cameras = [sample(inner.value_proj(value[n, :, b]), spatial_shapes, anchors[n], *points) for n in range(N)]
    return module.output_proj((torch.stack(cameras) * seen).sum(0) / seen.sum(0).clamp(min=1)) + query[b]


def with_gradients(module, out):
    return out, torch.autograd.grad(out.square().sum(), list(module.parameters()))


@pytest.mark.parametrize(("kind", "drop"), [("msda", None), ("tsa", None), ("tsa", "value"), ("sca", None)])
@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_each_sample_follows_the_definition(kind, drop, backend):
    module, arguments = build(kind, dtype=torch.float64, backend=backend)
    arguments.pop(drop, None)
    expected = torch.stack([definition(kind, module, b, **arguments) for b in range(2)])
    torch.testing.assert_close(with_gradients(module, module(**arguments)), with_gradients(module, expected))


def test_tsa_with_the_batch_second_a_mask_and_an_identity():
    module, arguments = build("tsa")
    mask = torch.zeros(4, 15, dtype=torch.bool, device=DEVICE)
    identity = torch.randn_like(arguments["query"])
    mask[2:] = True
    expected = module(**arguments) - arguments["query"] + identity
    expected[1] = module.output_proj.bias + identity[1]
    module.batch_first = False
    swapped = {name: arguments[name].transpose(0, 1) for name in ("query", "query_pos", "value")}
    out = module(**arguments | swapped, identity=identity.transpose(0, 1), key_padding_mask=mask)
    torch.testing.assert_close(out.transpose(0, 1), expected)


def test_tsa_without_history_projects_once():
    module, arguments = build("tsa")
    rows = []
    module.value_proj.register_forward_hook(lambda layer, inputs, out: rows.append(out.numel() // C))
    module(**arguments | {"value": None})
    assert rows == [2 * 15]


def test_sca_with_a_key_a_mask_and_a_residual():
    module, arguments = build("sca")
    residual, key = torch.randn_like(arguments["query"]), arguments["value"]
    mask = torch.zeros(key.shape[:3], dtype=torch.bool, device=DEVICE)
    mask[:, :, 1] = True
    expected = module(**arguments) - arguments["query"] + residual
    expected[1] = module.output_proj.bias + residual[1]
    torch.testing.assert_close(
        module(**arguments | {"value": None}, key=key, residual=residual, key_padding_mask=mask), expected
    )


@pytest.mark.parametrize(
    ("make", "prefix", "inputs", "points"),
    [
        (MSDeformAttn, "", 256, 128),
        (TemporalSelfAttention, "", 512, 256),
        (SpatialCrossAttention, "deformable_attention.", 256, 256),
    ],
)
def test_parameters_are_the_originals(make, prefix, inputs, points):
    state = make().state_dict()
    layers = {"sampling_offsets": (2 * points, inputs), "attention_weights": (points, inputs), "value_proj": (256, 256)}
    layers = {prefix + name: shape for name, shape in layers.items()} | {"output_proj": (256, 256)}
    expected = {
        f"{name}.{part}": shape[:n] for name, shape in layers.items() for part, n in (("weight", 2), ("bias", 1))
    }
    assert {name: tuple(tensor.shape) for name, tensor in state.items()} == expected
    bias = state.pop(f"{prefix}sampling_offsets.bias").view(8, -1, 8 if prefix else 4, 2)
    torch.testing.assert_close(bias[3, -1, 2], torch.tensor([-3.0, 3]))
    torch.testing.assert_close(bias[6, 0, 1], torch.tensor([0.0, -2]))
    for name, tensor in state.items():
        bound = math.sqrt(6 / 512) if name.endswith("proj.weight") else 0
        assert tensor.abs().max().item() == pytest.approx(bound, rel=0.01)


@each
def test_copies_and_pickles(kind):
    module, arguments = build(kind)
    expected = module(**arguments)
    for twin in (copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        assert torch.equal(twin(**arguments), expected)


@each
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_half_precision(kind, dtype):
    module, arguments = build(kind)
    expected = module(**arguments)
    optimizer, scaler = torch.optim.SGD(module.parameters(), 0.1), torch.amp.GradScaler(DEVICE, 2.0**127)
    before = copy.deepcopy(module.state_dict())
    with torch.autocast(DEVICE, dtype):
        out = module(**arguments)
    scaler.scale(out.float().sum()).backward()
    scaler.step(optimizer)
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)  # The scaler saw the overflow.
    for half in (out, module.to(dtype)(**cast(arguments, dtype))):
        assert (half - expected).norm() < 8 * torch.finfo(dtype).eps * expected.norm()


def test_autocast_does_not_round_locations():
    module = MSDeformAttn(1, 1, 1, 1).to(DEVICE)
    for layer in (module.value_proj, module.output_proj):
        torch.nn.init.ones_(layer.weight)
    stripes = (torch.arange(1000.0, device=DEVICE) % 2).view(1, 1000, 1)
    references = torch.tensor([900.75 / 1000, 0.5], device=DEVICE).view(1, 1, 1, 2)
    with torch.autocast(DEVICE, torch.bfloat16):
        assert module(stripes[:, :1], references, stripes, [(1, 1000)]).item() == 0.75  # at pixel 901.25


@each
def test_compiles_once_for_all_sizes(kind):
    torch.compiler.reset()
    module, counter = build(kind)[0], CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(module, backend=counter, fullgraph=True, dynamic=True)
    counts = set()
    for height, width in [(7, 5), (6, 9)]:
        arguments = build(kind, 13, height, width)[1]
        torch.testing.assert_close(
            with_gradients(module, compiled(**arguments)), with_gradients(module, module(**arguments))
        )
        counts.add(counter.frame_count)
    assert len(counts) == 1 and 0 not in counts


def test_per_sample_gradients():
    module, arguments = build("msda", dtype=torch.float64)
    shapes, parameters = arguments.pop("input_spatial_shapes"), dict(module.named_parameters())

    def loss(parameters, one):
        batch = {name: tensor[None] for name, tensor in one.items()} | {"input_spatial_shapes": shapes}
        return torch.func.functional_call(module, parameters, (), batch).square().sum()

    found = torch.vmap(torch.func.grad(loss), (None, 0))(parameters, arguments)
    expected = torch.autograd.grad(
        loss(parameters, {name: t[1] for name, t in arguments.items()}), list(parameters.values())
    )
    torch.testing.assert_close([grad[1] for grad in found.values()], list(expected))


@each
def test_errors_name_the_callers_argument(kind):
    module, arguments = build(kind)
    for name, item in arguments.items():
        if isinstance(item, torch.Tensor):
            wrong = [item[None], item.long(), item.to("meta"), "text"]
        else:
            wrong = [None, [(4, 4)] * len(item), [*item, (1, 1)], torch.ones(len(item), 2)]
        for change in wrong:
            with pytest.raises((ValueError, TypeError), match=f"^{name} must"):
                module(**arguments | {name: change})
    for name in {"query", "query_pos"} & arguments.keys():
        with pytest.raises(TypeError, match=f"^{name} must have dtype torch.float32, got torch.float64"):
            module(**arguments | {name: arguments[name].double()})


def test_sizes_are_checked():
    with pytest.raises(ValueError, match="multiple of the number of heads, got 30 and 8"):
        MSDeformAttn(30)
    with pytest.raises(ValueError, match="0 points"):
        SpatialCrossAttention(num_points=0)
