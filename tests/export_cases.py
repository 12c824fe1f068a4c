"""Small models that read their level shapes from their feature maps, and the routes that export them."""

import io

import pytest
import torch
from torch import nn
from torch.export import Dim

import triton_deform
from triton_deform.export import decompose
from triton_deform.nn import MSDeformAttn, SpatialCrossAttention, TemporalSelfAttention

WIDTH, HEADS, CAMERAS = 8, 2, 3
NAMES = ["fine", "coarse", "query"]
AXES = {"fine": [0, 2, 3], "coarse": [0, 2, 3], "query": [0, 1]}
DYNAMIC = {name: dict.fromkeys(axes, Dim.DYNAMIC) for name, axes in AXES.items()}
# B, Q and the two levels
EXAMPLE = (2, 5, (4, 8), (3, 6))
OTHER_SIZES = [(2, 5, (8, 4), (6, 3)), (3, 11, (9, 13), (5, 7)), (1, 1, (2, 3), (1, 1))]


def inputs(batch, queries, *levels):
    return (*(torch.randn(batch, WIDTH, *level) for level in levels), torch.randn(batch, queries, WIDTH))


class Model(nn.Module):
    """It calls one operator or layer, with the level tables as lists or as tensors."""

    def __init__(self, kind, tables="lists"):
        super().__init__()
        self.kind, self.tables = kind, tables
        self.project = nn.Linear(WIDTH, 96)
        self.layer = LAYERS[kind]() if kind in LAYERS else None
        for parameter in self.parameters():
            nn.init.normal_(parameter, std=0.3)
        self.eval()

    def forward(self, fine, coarse, query):
        if self.kind == "convolution":
            return self.convolution(fine, coarse, query)
        shapes = [maps.shape[2:] for maps in (fine, coarse)]
        starts = [0, fine.shape[2] * fine.shape[3]]
        if self.tables == "tensors":
            one = torch.ones((), dtype=torch.int64)
            shapes = torch.stack([one * side for shape in shapes for side in shape]).reshape(2, 2)
            starts = torch.stack([one * start for start in starts])
        pixels = torch.cat([fine.flatten(2), coarse.flatten(2)], 2).transpose(1, 2)
        return getattr(self, self.kind)(pixels, query, shapes, starts)

    def draw(self, query, *axes, first=0):
        """Numbers of shape (B, Q, *axes) that depend on the query."""
        return self.project(query)[..., first : first + torch.Size(axes).numel()].reshape(*query.shape[:2], *axes)

    def points(self, query, *axes):
        return self.draw(query, HEADS, *axes, 2), self.draw(query, HEADS, *axes, first=48)

    def references(self, query, *axes):
        return 0.5 + 0.3 * self.draw(query, *axes, first=72)

    def cameras(self, query):
        """Anchors (B, N, Q, Z, 2), which hold NaN where the camera does not see the query, and (B, N, Q)."""
        visible = self.draw(query, CAMERAS, first=90) > 0.2
        anchors = self.references(query, CAMERAS, 2, 2) * visible[..., None, None] / visible[..., None, None]
        return anchors.transpose(1, 2), visible.transpose(1, 2)

    def plain(self, pixels, query, shapes, starts):
        offsets, weights = self.points(query, 2, 3)
        return triton_deform.ms_deform_attn(heads(pixels), shapes, 0.5 + offsets / 3, weights, level_start_index=starts)

    def discrete(self, pixels, query, shapes, starts):
        offsets, weights = self.points(query, 5)
        options = {"points_per_level": [2, 3], "sampling": "discrete"}
        return triton_deform.ms_deform_attn(heads(pixels), shapes, 0.5 + offsets / 3, weights, **options)

    def fused(self, pixels, query, shapes, starts):
        shared = self.references(query, 1, 2)[:1]
        return triton_deform.fused_ms_deform_attn(heads(pixels), shapes, shared, *self.points(query, 2, 3))

    def boxes(self, pixels, query, shapes, starts):
        boxes, options = self.references(query, 2, 4), {"points_per_level": [1, 4], "offset_scale": 0.7}
        return triton_deform.fused_ms_deform_attn(heads(pixels), shapes, boxes, *self.points(query, 5), **options)

    def temporal(self, pixels, query, shapes, starts):
        value, references = heads(views(pixels, 2, 1)), self.references(query, 2, 2, 2).transpose(1, 2)
        return triton_deform.temporal_self_attn(value, shapes, references, *self.points(query, 2, 2, 3))

    def spatial(self, pixels, query, shapes, starts):
        value = heads(views(pixels, CAMERAS, 1))
        return triton_deform.spatial_cross_attn(value, shapes, *self.cameras(query), *self.points(query, 2, 3))

    def aggregation(self, pixels, query, shapes, starts):
        value, locations = heads(views(pixels, CAMERAS, 1)), 0.5 + self.draw(query, 2, CAMERAS, 2) / 2
        weights = self.draw(query, 2, CAMERAS, 2, HEADS, first=48)
        return triton_deform.deformable_aggregation(value, shapes, locations, weights)

    def convolution(self, fine, coarse, query):
        x = fine.permute(0, 2, 3, 1) + coarse.mean((1, 2, 3))[:, None, None, None] + query[:, :1, None]
        projected = nn.functional.conv2d(fine, self.project.weight[..., None, None], stride=(1, 2)).permute(0, 2, 3, 1)
        offsets = projected[..., : HEADS * 16].reshape(*projected.shape[:3], HEADS, 8, 2)
        weights = projected[..., 48 : 48 + HEADS * 8].reshape(*projected.shape[:3], HEADS, 8).softmax(4)
        return triton_deform.dcn(heads(x), offsets, weights, stride=(1, 2), offset_scale=0.7, remove_center=True)

    def detr_layer(self, pixels, query, shapes, starts):
        return self.layer(query, self.references(query, 2, 2), pixels, shapes, starts, pixels[..., 0] > 1)

    def temporal_layer(self, pixels, query, shapes, starts):
        pixels = pixels + query[:, :1]
        references = views(self.references(pixels, 2, 2), 2, 1).flatten(0, 1)
        tables = {"reference_points": references, "spatial_shapes": shapes, "level_start_index": starts}
        return self.layer(self.layer(pixels, **tables), value=views(pixels, 2, 1).flatten(0, 1), **tables)

    def spatial_layer(self, pixels, query, shapes, starts):
        anchors, visible = (tensor.transpose(0, 1) for tensor in self.cameras(query))
        cameras = {"reference_points_cam": anchors, "bev_mask": visible[..., None].expand(-1, -1, -1, 2)}
        value = views(pixels.transpose(0, 1), CAMERAS, 0)
        return self.layer(query, value=value, spatial_shapes=shapes, level_start_index=starts, **cameras)


LAYERS = {
    "detr_layer": lambda: MSDeformAttn(WIDTH, 2, HEADS, 3),
    "temporal_layer": lambda: TemporalSelfAttention(WIDTH, HEADS, 2, 3),
    "spatial_layer": lambda: SpatialCrossAttention(WIDTH, CAMERAS, HEADS, 2, 4),
}
KINDS = ["plain", "discrete", "fused", "boxes", "temporal", "spatial", "aggregation", "convolution", *LAYERS]


def heads(pixels):
    return pixels.reshape(*pixels.shape[:-1], HEADS, WIDTH // HEADS)


def views(tensor, count, axis):
    return torch.stack([tensor * (1 - 0.3 * view) for view in range(count)], axis)


def assert_follows_sizes(run, model, sizes=OTHER_SIZES):
    for size in (EXAMPLE, *sizes):
        given = inputs(*size)
        torch.testing.assert_close(run(*given), model(*given))


def traced(model, example):
    if not hasattr(torch.jit, "trace"):
        pytest.skip("this release of torch has no torch.jit.trace")
    file = io.BytesIO()
    torch.jit.save(torch.jit.trace(model, example), file)
    return torch.jit.load(io.BytesIO(file.getvalue()))


def program(model, example):
    return torch.export.export(model, example, dynamic_shapes=DYNAMIC)


def decomposed(model, example):
    file = io.BytesIO()
    torch.export.save(decompose(program(model, example)), file)
    return torch.export.load(io.BytesIO(file.getvalue()))


def onnx_by_dynamo(model, example):
    pytest.importorskip("onnxscript")
    return torch.onnx.export(model, example, dynamic_shapes=DYNAMIC, dynamo=True, verbose=False).model_proto


def onnx_of_a_program(model, example):
    pytest.importorskip("onnxscript")
    return torch.onnx.export(program(model, example), dynamo=True, verbose=False).model_proto


def onnx_by_tracing(model, example, opset=17):
    onnx, file = pytest.importorskip("onnx"), io.BytesIO()
    axes = {name: {axis: f"{name}{axis}" for axis in axes} for name, axes in AXES.items()}
    torch.onnx.export(model, example, file, input_names=NAMES, dynamic_axes=axes, opset_version=opset, dynamo=False)
    return onnx.load_from_string(file.getvalue())


def in_onnx_runtime(graph):
    """Check that a graph has only standard operators, and return a function that runs it."""
    assert {node.domain for node in graph.graph.node} == {""}
    assert not graph.functions
    runtime = pytest.importorskip("onnxruntime")
    options = runtime.SessionOptions()
    options.intra_op_num_threads = 1
    session = runtime.InferenceSession(graph.SerializeToString(), options)

    def run(*tensors):
        feed = {slot.name: tensor.numpy() for slot, tensor in zip(session.get_inputs(), tensors, strict=True)}
        return torch.from_numpy(session.run(None, feed)[0])

    return run
