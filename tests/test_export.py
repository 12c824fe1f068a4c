"""ONNX export to standard operators, and saved `torch.export` programs."""

import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.export import Dim

import triton_deform
from triton_deform.nn import MSDeformAttn, SpatialCrossAttention, TemporalSelfAttention

SHAPES = [(4, 3), (2, 3)]
BATCH, QUERIES = Dim.DYNAMIC, Dim.DYNAMIC


class Exported(nn.Module):
    """A layer whose level shapes are a list, a tensor that it holds, or an input."""

    def __init__(self, shapes):
        super().__init__()
        self.layer = self.build()
        for parameter in self.parameters():
            nn.init.normal_(parameter, std=0.4)
        self.shapes = nn.Buffer(torch.tensor(SHAPES)) if shapes == "buffer" else SHAPES
        self.eval()

    def forward(self, inputs):
        return self.call(**{"shapes": self.shapes} | inputs)


class Points(Exported):
    coordinates = 2
    dynamic = (("query", {0: BATCH, 1: QUERIES}), ("references", {0: BATCH, 1: QUERIES}), ("value", {0: BATCH}))

    def build(self):
        return MSDeformAttn(8, 2, 2, 3)

    def call(self, query, references, value, shapes):
        return self.layer(query, references, value, shapes, None, value[..., 0] > 1)

    def inputs(self, batch, queries):
        references = torch.rand(batch, queries, 2, self.coordinates)
        return {"query": torch.randn(batch, queries, 8), "references": references, "value": torch.randn(batch, 18, 8)}


class Boxes(Points):
    coordinates = 4


class Temporal(Exported):
    """Its queries are its pixels, so only the batch varies."""

    dynamic = (("query", {0: BATCH}), ("references", {0: BATCH}), ("value", {0: BATCH}))

    def build(self):
        return TemporalSelfAttention(8, 2, 2, 3)

    def call(self, query, references, value, shapes):
        first = self.layer(query, reference_points=references, spatial_shapes=shapes)
        return self.layer(first, value=value, reference_points=references, spatial_shapes=shapes)

    def inputs(self, batch, queries):
        references = torch.rand(2 * batch, 18, 2, 2)
        return {"query": torch.randn(batch, 18, 8), "references": references, "value": torch.randn(2 * batch, 18, 8)}


class Spatial(Exported):
    dynamic = (
        ("query", {0: BATCH, 1: QUERIES}),
        ("references", {1: BATCH, 2: QUERIES}),
        ("mask", {1: BATCH, 2: QUERIES}),
        ("value", {2: BATCH}),
    )

    def build(self):
        return SpatialCrossAttention(8, 2, 2, 2, 4)

    def call(self, query, references, mask, value, shapes):
        return self.layer(query, value, value, reference_points_cam=references, bev_mask=mask, spatial_shapes=shapes)

    def inputs(self, batch, queries):
        mask = torch.rand(2, batch, queries, 2) > 0.7
        references = torch.rand(2, batch, queries, 2, 2).masked_fill(~mask.any(-1)[..., None, None], torch.nan)
        query, value = torch.randn(batch, queries, 8), torch.randn(2, 18, batch, 8)
        return {"query": query, "references": references, "mask": mask, "value": value}


class Discrete(Points):
    def call(self, query, references, value, shapes):
        offsets, logits = (tensor.flatten(3, 4) for tensor in self.layer.project_query(query))
        options = {"points_per_level": [2, 4], "sampling": "discrete"}
        value = value.unflatten(-1, (2, 4))
        return triton_deform.fused_ms_deform_attn(value, shapes, references, offsets, logits, **options)


def onnx_runner(path):
    """Check that a file has only standard operators, and return a function that runs it."""
    graph = pytest.importorskip("onnx").load(path)
    assert {node.domain for node in graph.graph.node} == {""}
    assert not graph.functions
    session = pytest.importorskip("onnxruntime").InferenceSession(path)

    def run(inputs):
        feed = {slot.name: tensor.numpy() for slot, tensor in zip(session.get_inputs(), inputs.values(), strict=True)}
        return torch.from_numpy(session.run(None, feed)[0])

    return run


@pytest.mark.parametrize(
    ("kind", "shapes"),
    [(Points, "list"), (Boxes, "buffer"), (Temporal, "input"), (Spatial, "input"), (Discrete, "input")],
)
def test_onnx_keeps_batch_and_queries_dynamic(kind, shapes, tmp_path):
    pytest.importorskip("onnxscript")
    model, dynamic = kind(shapes), dict(kind.dynamic)
    example, tables = model.inputs(3, 5), [{}, {}]
    if shapes == "input":  # The graph must follow its input, not the example's values.
        tables = [{"shapes": torch.tensor(SHAPES)}, {"shapes": torch.tensor([(1, 2), (2, 8)])}]
        dynamic["shapes"] = None
    arguments = {"inputs": example | tables[0]}
    torch.onnx.export(model, (), tmp_path / "model.onnx", kwargs=arguments, dynamic_shapes={"inputs": dynamic})
    run = onnx_runner(tmp_path / "model.onnx")
    for (batch, queries), table in zip([(4, 9), (1, 1)], tables, strict=True):
        inputs = model.inputs(batch, queries) | table
        torch.testing.assert_close(run(inputs), model(inputs))


def test_onnx_export_refuses_shapes_that_do_not_describe_the_value():
    pytest.importorskip("onnxscript")
    model = Points("list")
    model.shapes = [(4, 3), (2, 2)]
    with pytest.raises(torch.onnx.OnnxExporterError, match="must add up to the S = 18"):
        torch.onnx.export(model, (), kwargs={"inputs": model.inputs(2, 5)})


def test_saved_programs_load_in_a_new_process(tmp_path):
    for kind, shapes in ((Points, "list"), (Temporal, "buffer"), (Spatial, "buffer")):
        model = kind(shapes)
        program = torch.export.export(model, (model.inputs(3, 5),), dynamic_shapes=(dict(kind.dynamic),))
        assert torch.ops.triton_deform.attend.default in [node.target for node in program.graph.nodes]
        torch.export.save(program, tmp_path / f"{kind.__name__}.pt2")
        inputs = model.inputs(4, 9)
        torch.save((inputs, model(inputs)), tmp_path / f"{kind.__name__}.pt")
    script = (
        "import pathlib, sys, torch, triton_deform\n"
        "for path in pathlib.Path(sys.argv[1]).glob('*.pt2'):\n"
        "    inputs, expected = torch.load(path.with_suffix('.pt'))\n"
        "    torch.testing.assert_close(torch.export.load(path).module()(inputs), expected)\n"
        "    print(path.stem)\n"
    )
    done = subprocess.run([sys.executable, "-c", script, tmp_path], capture_output=True, text=True)
    assert sorted(done.stdout.split()) == ["Points", "Spatial", "Temporal"], done.stderr
