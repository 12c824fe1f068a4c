import copy

import pytest
import skimage.data
import torch
import transformers
from torch.testing import assert_close
from torchvision.ops import box_iou
from torchvision.transforms.functional import normalize, to_tensor

from triton_deform.models import detect, from_transformers, load_pretrained, pad_images, set_loss

# With auxiliary_loss, transformers' DETR feeds its final norm back into the decoder, which DETR itself does not.
DETR = {"model_type": "detr"}
DEFORMABLE = {"model_type": "deformable_detr", "num_feature_levels": 5, "auxiliary_loss": True}
REFINE = DEFORMABLE | {"with_box_refine": True}
TWO_STAGE = REFINE | {"two_stage": True, "two_stage_num_proposals": 7}


def their_model(model_type, **options):
    sizes = {"d_model": 64, "encoder_layers": 2, "decoder_layers": 3, "num_queries": 9, "num_labels": 3}
    sizes |= {"encoder_ffn_dim": 48, "decoder_ffn_dim": 48}
    backbone = transformers.TimmBackboneConfig(backbone="test_resnet", out_indices=[2, 3, 4])
    config = transformers.AutoConfig.for_model(model_type, backbone_config=backbone, **sizes | options)
    return transformers.AutoModelForObjectDetection.from_config(config).eval()


@pytest.mark.parametrize(
    "options",
    [DETR, DEFORMABLE, REFINE, TWO_STAGE],
    ids=["detr", "deformable", "refine", "two-stage"],
)
def test_outputs_loss_and_gradients_match_transformers(options, batch, make_targets, shake):
    theirs, (images, padding), targets = their_model(**options), batch, make_targets(4, 11)
    if options.get("with_box_refine"):  # Give each layer's heads their own weights, in case they are tied.
        for heads in (theirs.class_embed, theirs.bbox_embed):
            for index, head in enumerate(heads):
                heads[index] = copy.deepcopy(head)
        theirs.model.decoder.class_embed, theirs.model.decoder.bbox_embed = theirs.class_embed, theirs.bbox_embed
    shake(theirs)
    ours = from_transformers(theirs)
    images.requires_grad_()
    expected = theirs(images, ~padding, labels=[{"class_labels": labels, "boxes": boxes} for labels, boxes in targets])
    output = ours(images, padding)
    layers = [*(expected.auxiliary_outputs or []), {"logits": expected.logits, "pred_boxes": expected.pred_boxes}]
    for layer, wanted in zip(output.layers[-len(layers) :], layers, strict=True):
        assert_close(layer.logits, wanted["logits"], atol=1e-4, rtol=0)
        assert_close(layer.boxes, wanted["pred_boxes"], atol=1e-4, rtol=0)
    if output.proposals is not None:
        assert_close(output.proposals.logits, expected.enc_outputs_class[..., :1], atol=1e-4, rtol=0)
        assert_close(output.proposals.boxes, expected.enc_outputs_coord_logits.sigmoid(), atol=1e-4, rtol=0)

    losses = set_loss(output, targets)
    loss = losses["final"] + losses["auxiliary"] * theirs.config.auxiliary_loss  # Theirs leaves the proposals out.
    assert_close(loss, expected.loss)
    (gradient,), (wanted,) = torch.autograd.grad(loss, images), torch.autograd.grad(expected.loss, images)
    assert (gradient - wanted).norm() < 1e-4 * wanted.norm()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model_type": "conditional_detr"}, "model_type must be 'detr' or 'deformable_detr'"),
        (DETR | {"activation_function": "gelu"}, "activation_function must be 'relu'"),
        (DEFORMABLE | {"decoder_attention_heads": 4}, "decoder_attention_heads must be 8"),
    ],
)
def test_a_model_that_would_differ_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        from_transformers(their_model(**options))


@torch.no_grad()
def test_pretrained_detr_matches_transformers_and_finds_objects_in_photographs():
    name = "facebook/detr-resnet-50"
    detector, names = load_pretrained(name)
    photographs = [skimage.data.coffee(), skimage.data.chelsea()]
    images, padding = pad_images(
        [normalize(to_tensor(p), [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]) for p in photographs]
    )
    prediction = detector(images, padding).final
    expected = transformers.AutoModelForObjectDetection.from_pretrained(name)(images, ~padding)
    assert_close(prediction.logits, expected.logits, atol=1e-3, rtol=0)
    assert_close(prediction.boxes, expected.pred_boxes, atol=1e-4, rtol=0)

    coffee, cat = detect(prediction, [p.shape[:2] for p in photographs], threshold=0.9)
    found = dict(zip([names[label] for label in coffee.labels.tolist()], coffee.corners, strict=True))
    assert {"cup", "spoon"} <= found.keys()
    assert box_iou(found["cup"][None], torch.tensor([[170.0, 18, 410, 305]])) > 0.8  # a model-labelled box
    assert [names[label] for label in cat.labels.tolist()] == ["cat"]
