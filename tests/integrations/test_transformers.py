"""Every transformers model with deformable attention, small and random, against its unpatched self."""

import copy
import pickle

import pytest
import torch
from torch import nn

from tests.integrations.hosts import record_operators
from tests.test_export import onnx_runner
from triton_deform import patch

transformers = pytest.importorskip("transformers")
pytest.importorskip("scipy")  # The segmentation models' constructors ask for it.

FUSED, PLAIN = "fused_ms_deform_attn", "ms_deform_attn"
STAGES = ["stage1", "stage2", "stage3", "stage4"]
RESNET = {
    "model_type": "resnet",
    "embedding_size": 8,
    "hidden_sizes": [8] * 4,
    "depths": [1] * 4,
    "layer_type": "basic",
}
TEXT = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
VIT = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 64, "patch_size": 16}
DECODER = {"d_model": 32, "decoder_layers": 2, "decoder_ffn_dim": 16, "num_queries": 5}
DETR = DECODER | {"encoder_layers": 1, "encoder_ffn_dim": 16, "backbone_config": RESNET | {"out_features": STAGES[1:]}}
GROUNDING = DETR | {"text_config": TEXT | {"model_type": "bert", "vocab_size": 1100}}
RT = DETR | {"encoder_hidden_dim": 32, "encoder_in_channels": [8] * 3, "decoder_in_channels": [32] * 3}
LAYOUT = RT | {"backbone_config": RESNET | {"out_features": STAGES}, "x4_feat_dim": 8, "mask_feature_channels": [8, 8]}
SEGMENTER = {
    "backbone_config": RESNET | {"out_features": STAGES},
    "encoder_layers": 1,
    "decoder_layers": 2,
    "num_queries": 5,
    "hidden_dim": 32,
    "dim_feedforward": 16,
    "encoder_feedforward_dim": 16,
}
WINDOWED = VIT | {"out_features": ["stage1"], "num_windows": 1}
OMDET = {
    "text_config": TEXT | {"model_type": "clip_text_model", "vocab_size": 1100},
    "backbone_config": {
        "model_type": "swin",
        "embed_dim": 4,
        "depths": [1] * 4,
        "num_heads": [1] * 4,
        "window_size": 2,
        "out_features": STAGES[1:],
    },
    **dict.fromkeys(["text_projection_in_dim", "text_projection_out_dim", "class_embed_dim"], 16),
    **dict.fromkeys(["task_encoder_hidden_dim", "encoder_dim_feedforward", "decoder_dim_feedforward"], 16),
    **dict.fromkeys(["encoder_hidden_dim", "decoder_hidden_dim"], 32),
    "encoder_in_channels": [8, 16, 32],
    "vision_features_channels": [32] * 3,
    "decoder_num_layers": 2,
    "num_queries": 5,
    "image_size": 64,
    "apply_layernorm_after_vision_backbone": False,
}
MODELS = {
    "deformable_detr": DETR,
    "deformable_detr+boxes": DETR | {"two_stage": True, "with_box_refine": True, "two_stage_num_proposals": 5},
    "grounding-dino": GROUNDING,
    "mm-grounding-dino": GROUNDING,
    "omdet-turbo": OMDET,
    "rt_detr": RT,
    "rt_detr_v2": RT | {"decoder_n_points": 3, "decoder_offset_scale": 0.7},
    "rt_detr_v2+discrete": RT | {"decoder_method": "discrete"},
    "d_fine": RT,
    "d_fine+uneven": RT | {"decoder_n_points": [3, 6, 3]},
    "deimv2": RT,
    "lw_detr": DECODER
    | {"backbone_config": WINDOWED | {"model_type": "lw_detr_vit"}, "projector_scale_factors": [1.0], "group_detr": 1},
    "rf_detr": DECODER | {"backbone_config": WINDOWED | {"model_type": "rf_detr_dinov2"}, "group_detr": 1},
    "pp_doclayout_v2": RT,
    "pp_doclayout_v3": LAYOUT,
    "pp_doclayout_v4": RT | {"hidden_size": 32},
    "mask2former": SEGMENTER | {"feature_size": 32, "mask_feature_size": 32},
    "oneformer": SEGMENTER | {"conv_dim": 32, "mask_dim": 32, "text_encoder_width": 32, "task_seq_len": 4},
}


def build(name, **changes):
    model_type = name.partition("+")[0]
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this release of transformers has no {name}")
    config = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(MODELS[name] | changes))
    if name == "omdet-turbo":
        model = transformers.OmDetTurboForObjectDetection(config)
    elif name == "deformable_detr+boxes":
        model = transformers.DeformableDetrForObjectDetection(config)
    elif name == "pp_doclayout_v2":
        model = transformers.PPDocLayoutV2Model(config)
    else:
        model = transformers.AutoModel.from_config(config)
    for module in model.modules():  # Many start at zero, which would hide a wrong use of them.
        if isinstance(module, (nn.Linear, nn.Conv2d)):
            module.reset_parameters()
        if isinstance(module, nn.Conv2d):  # With the default gain the image would fade to constant maps.
            nn.init.kaiming_normal_(module.weight)
    return model.eval()


def inputs(name):
    pixels, mask = torch.randn(2, 3, 64, 64), torch.ones(2, 64, 64, dtype=torch.long)
    mask[1, 40:], mask[1, :, 48:] = 0, 0
    words = torch.tensor([[101, 7, 1012, 102]] * 2)
    if name == "omdet-turbo":
        texts = {f"{text}_input_ids": words for text in ("classes", "tasks")}
        texts |= {f"{text}_attention_mask": torch.ones_like(words) for text in ("classes", "tasks")}
        return {"pixel_values": pixels, "classes_structure": torch.tensor([1, 1]), **texts}
    extra = (
        {"input_ids": words}
        if "grounding" in name
        else {"task_inputs": torch.rand(2, 4)}
        if name == "oneformer"
        else {}
    )
    return {"pixel_values": pixels, "pixel_mask": mask, **extra}


def results(model, arguments):
    """The outputs, what each deformable layer returned, and the parameters' gradients."""
    returned = []
    for module in model.modules():
        if hasattr(module, "sampling_offsets"):
            module.register_forward_hook(lambda module, inputs, output: returned.extend(output))
    outputs = torch.utils._pytree.tree_leaves(dict(model(**arguments, output_attentions=True)))
    outputs = [item for item in (*outputs, *returned) if isinstance(item, torch.Tensor) and item.is_floating_point()]
    sum(output.nan_to_num(0, 0, 0).clamp(-9, 9).sin().mean() for output in outputs).backward()
    return outputs, {name: parameter.grad for name, parameter in model.named_parameters()}


def in_fp64(arguments):
    return {name: item.double() if item.is_floating_point() else item for name, item in arguments.items()}


@pytest.mark.parametrize("name", MODELS)
def test_results_weights_and_gradients_are_kept(name):
    host, arguments = build(name).double(), in_fp64(inputs(name))
    model = copy.deepcopy(host)
    report = patch(model)
    layers = [path for path, module in host.named_modules() if hasattr(module, "sampling_offsets")]
    assert report.switched == dict.fromkeys(layers, FUSED)
    assert not report.skipped
    torch.testing.assert_close(model.state_dict(), host.state_dict(), rtol=0, atol=0)
    actual, operators = record_operators(lambda: results(model, arguments))
    assert operators == list(report.switched.values())
    torch.testing.assert_close(actual, results(host, arguments))


@pytest.mark.parametrize("name", ["d_fine", "d_fine+uneven"])
def test_a_checkpoints_point_scales_are_used(name):
    host, arguments = build(name).double(), in_fp64(inputs(name))
    model = copy.deepcopy(host)
    patch(model)
    for layer in host.decoder.layers:
        layer.encoder_attn.num_points_scale.uniform_()
    model.load_state_dict(host.state_dict())
    torch.testing.assert_close(model(**arguments).last_hidden_state, host(**arguments).last_hidden_state)


@pytest.mark.parametrize("name", ["deformable_detr", "rt_detr_v2", "d_fine"])
def test_dtypes_under_autocast_are_kept(name):
    host, arguments = build(name), inputs(name)
    model = copy.deepcopy(host)
    patch(model)
    with torch.autocast("cpu"):
        actual, expected = ([output.dtype for output in results(each, arguments)[0]] for each in (model, host))
    assert actual == expected


def test_a_hook_added_to_attn_after_patching_runs():
    host, arguments = build("rt_detr"), inputs("rt_detr")
    model = copy.deepcopy(host)
    patch(model)
    for each in (host, model):
        each.decoder.layers[0].encoder_attn.attn.register_forward_hook(lambda module, inputs, output: 2 * output)
    output, operators = record_operators(lambda: model(**arguments).last_hidden_state)
    assert operators == [PLAIN, FUSED]
    torch.testing.assert_close(output, host(**arguments).last_hidden_state)
    assert list(patch(model).switched.values()) == operators


class Hidden(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, pixels):
        return self.model(pixels).last_hidden_state


def test_a_patched_model_pickles_and_exports_to_onnx(tmp_path):
    pytest.importorskip("onnxscript")
    backbone = RESNET | {"out_features": STAGES[:2], "hidden_sizes": [8, 8], "depths": [1, 1]}
    host = Hidden(build("deformable_detr", decoder_layers=1, num_feature_levels=2, backbone_config=backbone)).eval()
    model = copy.deepcopy(host)
    patch(model)
    model, pixels = pickle.loads(pickle.dumps(model)), torch.randn(3, 3, 64, 64)
    assert record_operators(lambda: model(pixels))[1] == [FUSED] * 2
    dynamic = ({0: torch.export.Dim.DYNAMIC},)
    torch.onnx.export(model, (torch.randn(2, 3, 64, 64),), tmp_path / "model.onnx", dynamic_shapes=dynamic, dynamo=True)
    torch.testing.assert_close(onnx_runner(tmp_path / "model.onnx")({"pixels": pixels}), host(pixels))
