"""Graphs with fused nodes, run in ONNX's reference evaluator with a stand-in for the plugins."""

import numpy as np
import pytest
import torch

from tests import export_cases as cases
from tests.export_cases import EXAMPLE, KINDS, NAMES, Model, assert_follows_sizes, inputs
from triton_deform.export import fused_nodes

evaluation = pytest.importorskip("onnx.reference")
OpRun = pytest.importorskip("onnx.reference.op_run").OpRun
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")

# target: (domain, operator, attributes)
NODES = {
    "tensorrt": ("nvidia", "MultiscaleDeformableAttnPlugin_TRT", {"plugin_version": b"1"}),
    "tensorrt-v2": ("nvidia", "MultiscaleDeformableAttnPlugin_TRT", {"plugin_version": b"2"}),
    "mmdeploy": ("mmdeploy", "MMCVMultiScaleDeformableAttention", {"im2col_step": 64}),
}
VIEWS = {
    "temporal": 2,
    "temporal_layer": 4,
    "aggregation": cases.CAMERAS,
    "spatial": cases.CAMERAS,
    "spatial_layer": cases.CAMERAS,
}


def plugin(value, shapes, starts, locations, weights):
    """What both plugins require of their inputs, and what they compute, as (B, Q, M, D)."""
    (batch, _, heads, channels), (_, queries, _, levels, points) = value.shape, weights.shape
    assert shapes.dtype == starts.dtype == np.int32 and value.dtype == locations.dtype == weights.dtype == np.float32
    assert shapes.shape == (levels, 2) and starts.shape == (levels,)
    assert locations.shape == (*weights.shape, 2) == (batch, queries, heads, levels, points, 2)
    output = np.zeros((batch, queries, heads, channels), np.float32)
    for sample, query, head, level, point in np.ndindex(weights.shape):
        height, width = shapes[level]
        x, y = locations[sample, query, head, level, point] * (width, height) - 0.5
        if not (-1 < x < width and -1 < y < height):
            continue
        for row in range(max(int(np.floor(y)), 0), min(int(np.floor(y)) + 2, height)):
            for column in range(max(int(np.floor(x)), 0), min(int(np.floor(x)) + 2, width)):
                share = (1 - abs(x - column)) * (1 - abs(y - row)) * weights[sample, query, head, level, point]
                output[sample, query, head] += share * value[sample, starts[level] + row * width + column, head]
    return output


class MultiscaleDeformableAttnPlugin_TRT(OpRun):
    op_domain = "nvidia"

    def _run(self, *tensors, plugin_version):
        return (plugin(*tensors),)


class MMCVMultiScaleDeformableAttention(OpRun):
    op_domain = "mmdeploy"

    def _run(self, *tensors, im2col_step):
        output = plugin(*tensors)
        return (output.reshape(*output.shape[:2], -1),)


def check(kind, target, export, tables="lists"):
    model = Model(kind, tables)
    with fused_nodes(target):
        graph = export(model, inputs(*EXAMPLE))
    nodes = [node for node in graph.graph.node if node.domain]
    found = [(n.domain, n.op_type, {item.name: item.s or item.i for item in n.attribute}) for n in nodes]
    assert found == [NODES[target]] * VIEWS.get(kind, 1)
    assert not {"GridSample", "NonZero"} & {node.op_type for node in graph.graph.node}
    pytest.importorskip("onnx").checker.check_model(graph, full_check=True)
    stand_ins = [MultiscaleDeformableAttnPlugin_TRT, MMCVMultiScaleDeformableAttention]
    evaluator = evaluation.ReferenceEvaluator(graph, new_ops=stand_ins)

    def run(*tensors):
        feed = {name: tensor.numpy() for name, tensor in zip(NAMES, tensors, strict=True)}
        return torch.from_numpy(evaluator.run(None, feed)[0])

    assert_follows_sizes(run, model, [(2, 5, (8, 4), (6, 3)), (1, 7, (5, 9), (4, 7))])


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "discrete"])
@pytest.mark.parametrize(("target", "tables"), [("tensorrt", "lists"), ("mmdeploy", "tensors")])
def test_by_tracing(kind, target, tables):
    check(kind, target, cases.onnx_by_tracing, tables)


def test_by_dynamo():
    check("boxes", "tensorrt-v2", cases.onnx_by_dynamo)


@pytest.mark.slow
def test_cameras_by_dynamo():
    check("spatial", "tensorrt", cases.onnx_by_dynamo, "tensors")


def test_a_strict_program():
    """The exporter's second attempt at a model is such a program."""

    def export(model, example):
        pytest.importorskip("onnxscript")
        program = torch.export.export(model, example, dynamic_shapes=cases.DYNAMIC, strict=True)
        return torch.onnx.export(program, dynamo=True, verbose=False).model_proto

    check("plain", "mmdeploy", export)


def test_what_a_node_cannot_express_is_refused_by_name():
    example = inputs(*EXAMPLE)
    with fused_nodes("tensorrt"):
        with pytest.raises(ValueError, match="'tensorrt' node cannot express sampling='discrete'"):
            cases.onnx_by_tracing(Model("discrete"), example)
        with pytest.raises(torch.onnx.OnnxExporterError, match="'tensorrt' node cannot express sampling='discrete'"):
            cases.onnx_by_dynamo(Model("discrete"), example)
        with pytest.raises(ValueError, match=r"cannot express a value of dtype torch\.float64"):
            cases.onnx_by_tracing(Model("plain").double(), tuple(tensor.double() for tensor in example))
    with pytest.raises(ValueError, match=r"target must be one of 'tensorrt', .* got 'trt'"), fused_nodes("trt"):
        pass


def test_a_half_precision_model_feeds_the_node_in_fp32():
    """In fp16 the plugins would round the locations."""
    onnx = pytest.importorskip("onnx")
    with fused_nodes("mmdeploy"):
        graph = cases.onnx_by_tracing(Model("fused").half(), tuple(tensor.half() for tensor in inputs(*EXAMPLE)))
    graph = onnx.shape_inference.infer_shapes(graph).graph
    types = {item.name: item.type.tensor_type.elem_type for item in (*graph.value_info, *graph.output)}
    (node,) = (node for node in graph.node if node.domain)
    assert [types[node.input[index]] for index in (0, 3, 4)] == [onnx.TensorProto.FLOAT] * 3
    assert types[graph.output[0].name] == onnx.TensorProto.FLOAT16


def test_the_option_affects_only_onnx_exports_inside_its_block():
    model, example = Model("plain"), inputs(*EXAMPLE)
    with fused_nodes("tensorrt"):
        program = cases.decompose(torch.export.export(model, example))
    torch.testing.assert_close(program.module()(*example), model(*example))
    assert_follows_sizes(cases.in_onnx_runtime(cases.onnx_by_tracing(model, example)), model, [])
