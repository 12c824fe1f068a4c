import subprocess
import sys

import pytest
import torch
import transformers
from torch.testing import assert_close

import triton_deform
from bench.training.camera_scenes import GRID, camera_matrices
from triton_deform.inspection import draw_sampling, record_sampling
from triton_deform.models import BevEncoder, from_transformers
from triton_deform.nn import MSDeformAttn


def test_recording_needs_no_extra():
    code = "import sys; sys.modules.update(timm=None, matplotlib=None); from triton_deform.inspection import *"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_the_models_offer_the_same_functions():
    assert triton_deform.models.record_sampling is record_sampling
    assert triton_deform.models.draw_sampling is draw_sampling


def dots(axes):
    return torch.cat([torch.tensor(each.get_offsets().data) for each in axes.collections]).float()


def test_the_picture_puts_samples_on_their_pixels_with_areas_by_weight(tmp_path):
    layer = MSDeformAttn(8, n_levels=1, n_heads=1, n_points=2)  # It starts by looking 1 and 2 pixels to the right.
    layer.attention_weights.bias.data = torch.tensor([1.0, 4.0]).log()
    with record_sampling(layer) as calls:
        layer(torch.randn(1, 1, 8), torch.tensor([[[[0.25, 0.5]]]]), torch.randn(1, 50, 8), [(5, 10)])
    axes = draw_sampling(calls[0], 0, torch.rand(50, 100, 3))
    assert_close(dots(axes), torch.tensor([[34.5, 24.5], [44.5, 24.5]]))
    assert axes.lines[0].get_xydata().tolist() == [[24.5, 24.5]]
    light, heavy = axes.collections[0].get_sizes()
    assert heavy / light == pytest.approx(4)
    axes.figure.savefig(tmp_path / "picture.png")
    assert not layer._forward_hooks and not layer._forward_pre_hooks
    with pytest.raises(ValueError, match="query must be from 0 to 0, got 3"):
        draw_sampling(calls[0], 3)


@torch.no_grad()
def test_a_patched_model_gives_the_same_picture_as_our_copy_of_it(batch, shake):
    backbone = transformers.TimmBackboneConfig(backbone="test_resnet", out_indices=[2, 3, 4])
    sizes = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 2, "num_queries": 5, "with_box_refine": True}
    config = transformers.DeformableDetrConfig(backbone_config=backbone, **sizes)
    theirs, (images, padding) = shake(transformers.DeformableDetrForObjectDetection(config)).eval(), batch
    ours = from_transformers(theirs)
    triton_deform.patch(theirs)
    with record_sampling(theirs) as patched:
        theirs(images, ~padding)
    with record_sampling(ours) as own:
        ours(images, padding)
    assert (patched[2].module, own[2].module) == ("model.decoder.layers.1.encoder_attn", "decoder.1.image_attention")
    first, second = (draw_sampling(calls[2], 3, images[1, 0], sample=1) for calls in (patched, own))
    assert_close(dots(first), dots(second), atol=1e-3, rtol=0)
    assert first.patches[0].get_bbox().bounds == pytest.approx(second.patches[0].get_bbox().bounds, abs=1e-3)


@pytest.mark.parametrize(("sampling", "expected"), [("bilinear", [2.7, 0.7]), ("discrete", [3.0, 1.0])])
def test_the_plain_operator_takes_its_reference_from_the_layer(sampling, expected):
    class Layer(torch.nn.Module):
        def forward(self, value, reference_points):
            locations = reference_points[:, :, None, :, None] + 0.1
            return triton_deform.ms_deform_attn(
                value, [(2, 8)], locations, torch.ones(1, 1, 1, 1, 1), sampling=sampling
            )

    with record_sampling(layer := Layer()) as calls:
        layer(torch.randn(1, 16, 1, 4), torch.tensor([[[[0.3, 0.5]]]]))
    axes = draw_sampling(calls[0], 0)
    assert_close(dots(axes), torch.tensor([expected]))
    assert axes.lines[0].get_xydata()[0] == pytest.approx([1.9, 0.5])


def test_bev_queries_are_drawn_on_the_grid_and_on_the_cameras_that_see_them():
    encoder, cameras = BevEncoder(GRID, width=8, levels=1, heads=2, layers=1), camera_matrices()[None]
    with record_sampling(encoder) as calls:
        encoder([torch.randn(1, 6, 8, 6, 10)], cameras, torch.zeros(1, 3))
    (temporal, spatial), behind, under = calls, 10 * 20 + 2, 10 * 20 + 10
    assert draw_sampling(temporal, behind, torch.rand(20, 20), view=1).lines[0].get_xydata()[0] == pytest.approx(
        [2, 10]
    )
    assert spatial.views(behind) == [3]
    anchors = GRID.project(cameras)[0][3, 0, behind] * torch.tensor([10, 6]) - 0.5
    axes = draw_sampling(spatial, behind)
    assert_close(dots(axes)[:2], anchors + torch.tensor([[1, 0], [2, 0]]))
    with pytest.raises(ValueError, match=r"which are \[3\], got 0"):
        draw_sampling(spatial, behind, view=0)
    with pytest.raises(ValueError, match="no camera sees"):
        draw_sampling(spatial, under)
