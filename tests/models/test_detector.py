from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close
from torchvision.ops import generalized_box_iou

from bench.train_detector import small
from triton_deform.models import VARIANTS, Detector, DetectorConfig, Target, detect, record_sampling, set_loss
from triton_deform.models.boxes import corners, generalized_iou, stack_targets
from triton_deform.models.detector import Output
from triton_deform.models.heads import Prediction


@pytest.mark.parametrize("counts", [(0, 0), (0, 20)], ids=["no objects", "more objects than queries"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_every_parameter_gets_a_finite_gradient(variant, counts, batch, make_targets):
    detector, targets = Detector(small(variant)), make_targets(*counts)
    loss = sum(set_loss(detector(*batch, targets), targets).values())
    loss.backward()
    assert loss.isfinite()
    assert [name for name, p in detector.named_parameters() if p.grad is None or not p.grad.isfinite().all()] == []


@pytest.mark.parametrize("variant", ["detr", "deformable", "two-stage", "dn"])
def test_autocast_rounds_neither_references_nor_boxes(variant, batch, make_targets):
    detector, targets = Detector(small(variant)), make_targets(2, 3)
    with torch.autocast("cpu", torch.bfloat16), record_sampling(detector) as calls:
        output = detector(*batch, targets)
        assert sum(set_loss(output, targets).values()).isfinite()
    assert {output.final.boxes.dtype, *(call.tensors.references.dtype for call in calls)} == {torch.float32}


@torch.no_grad()
@pytest.mark.parametrize("variant", ["refine", "two-stage", "dab"])
def test_each_layer_samples_around_the_boxes_of_the_one_before(variant, shake):
    detector = shake(Detector(small(variant))).eval()
    with record_sampling(detector) as calls:
        layers = detector(torch.randn(1, 3, 64, 64)).layers
    for before, call in zip(layers[:-1], calls[-2:], strict=True):
        assert torch.equal(call.tensors.references[:, :, 0], before.boxes)
    assert (layers[0].boxes - layers[1].boxes).abs().max() > 0.01


def test_untrained_anchors_are_the_predicted_boxes_and_learn(batch, make_targets):
    detector, targets = Detector(small("dab")), make_targets(2, 3)
    output = detector(*batch)
    assert_close(output.final.boxes[1], detector.queries.anchors.sigmoid())
    sum(set_loss(output, targets).values()).backward()
    assert (detector.queries.anchors.grad.abs().amax(0) > 0).all()


def test_no_ground_truth_reaches_the_matching_queries(batch, make_targets, shake):
    detector = shake(Detector(small("dn")))
    first, second = (detector(*batch, make_targets(*counts)) for counts in ((4, 2), (4, 1)))
    assert torch.equal(first.final.logits, second.final.logits)
    assert torch.equal(first.final.boxes, second.final.boxes)
    assert not torch.allclose(first.denoised[-1].logits, second.denoised[-1].logits)
    detector.denoising = None
    assert_close(detector(*batch).final[:2], first.final[:2])


def test_a_denoising_group_reads_no_other_group_and_no_padding(batch, make_targets, shake):
    detector, noised = shake(Detector(small("dn"))), []
    detector.denoising.register_forward_hook(lambda module, inputs, result: noised.append(result[0]))
    output = detector(*batch, make_targets(4, 2))
    for group in range(3):
        result = output.denoised[-1].logits[1, 4 * group].sum()
        for gradient in torch.autograd.grad(result, [noised[0].content, noised[0].references], retain_graph=True):
            read = gradient[1].abs().sum(-1).nonzero()[:, 0].tolist()
            assert read == [*range(16), 16 + 4 * group, 17 + 4 * group]


def test_denoising_noise_is_bounded_and_exact_copies_cost_no_box_loss(batch, make_targets):
    """Untrained heads return their references."""
    targets = make_targets(4, 2)
    truth = targets[0].boxes.repeat(3, 1)
    change = (Detector(small("dn"))(*batch, targets).denoised[0].boxes[0] - truth).abs() / truth[:, 2:].tile(2)
    assert 0.1 < change[:, :2].max() <= 0.2 < change[:, 2:].max() <= 0.4

    output = Detector(replace(small("dn"), box_noise=0))(*batch, targets)
    labels = stack_targets(targets, 2, 3, "cpu").labels.repeat(1, 3)
    right = 40 * torch.nn.functional.one_hot(labels, 3) - 20.0
    perfect = output._replace(denoised=[layer._replace(logits=right) for layer in output.denoised])
    assert set_loss(perfect, targets)["denoising"] < 1e-4 < 1 < set_loss(output, targets)["denoising"]


def test_denoising_needs_targets_only_in_training(batch):
    detector = Detector(small("dn"))
    with pytest.raises(ValueError, match="needs targets in training mode"):
        detector(*batch)
    assert detector.eval()(*batch).denoised == []


def test_generalized_iou_matches_torchvision(make_targets):
    first, second = (target.boxes for target in make_targets(9, 7))
    assert_close(generalized_iou(first[:, None], second), generalized_box_iou(corners(first), corners(second)))


def test_detect_keeps_confident_queries_without_suppression():
    logits = torch.tensor([[[0.0, 3, 0], [0, 0, 9], [0, 5, 0]]])  # The last column is "no object".
    boxes = torch.tensor([0.5, 0.25, 0.2, 0.1]).expand(1, 3, 4)
    (found,) = detect(Prediction(logits, boxes, focal=False), [(100, 200)])
    assert (found.queries.tolist(), found.labels.tolist()) == ([2, 0], [1, 1])
    assert_close(found.corners, torch.tensor([[80.0, 20, 120, 30]] * 2))


def loss_of(boxes, targets):
    return set_loss(Output([Prediction(torch.zeros(2, 5, 3), boxes.expand(2, 5, 4), True)], [], None), targets)["final"]


def test_a_diverged_model_shows_in_the_loss(make_targets):
    assert loss_of(torch.tensor(torch.nan), make_targets(1, 2)).isnan()


@pytest.mark.parametrize("box", [[0.5, 0.5, -0.1, 0.1], [0.5, 0.5, 0, 0.1], [10, 20, 30, 40], [torch.nan, 0.5, 1, 1]])
def test_a_malformed_box_is_named(box, make_targets):
    targets = make_targets(1, 3)
    targets[1].boxes[2] = torch.tensor(box)
    with pytest.raises(ValueError, match=r"targets\[1\].boxes\[2\] must be \(centre x"):
        loss_of(torch.tensor(0.5), targets)


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ([Target(torch.tensor([3]), torch.full((1, 4), 0.5))], r"labels\[0\] must be from 0 to 2, got 3"),
        ([Target(torch.tensor([0]), torch.full((2, 4), 0.5))], r"boxes must have shape \(N=1, 4\)"),
        ([], "one Target for each of the 2 images"),
    ],
)
def test_other_bad_targets_are_refused(more, message, make_targets):
    with pytest.raises(ValueError, match=message):
        loss_of(torch.tensor(0.5), make_targets(1) + more)


def test_an_inverted_padding_mask_is_refused(batch):
    with pytest.raises(ValueError, match="padding must be false on each image"):
        Detector(small("deformable"))(batch[0], ~batch[1])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"queries": "anchors"}, "needs refine=True"),
        ({"denoising_groups": 2}, "needs queries='anchors'"),
        ({"deformable": False}, "needs levels=1"),
        ({"width": 40}, "multiple of 32"),
        ({"num_queries": 0}, "must be positive"),
    ],
)
def test_impossible_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        DetectorConfig(**options)
