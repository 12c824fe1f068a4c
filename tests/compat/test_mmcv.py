"""The operators that `mmcv-lite` gets from torchvision, called as `mmcv.ops` calls them."""

import pytest
import torch
import torch.nn.functional as F

from triton_deform.compat import mmcv

pytest.importorskip("torchvision")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_nms_counts_the_last_row_and_column_with_an_offset(dtype):
    boxes = torch.tensor([[0, 0, 2, 2], [1, 0, 3, 2], [9, 9, 10, 10]], dtype=dtype)  # IoU 1/3, or 1/2 with the offset
    scores = torch.tensor([0.5, 0.9, 0.7], dtype=dtype)
    assert mmcv.nms(boxes, scores, iou_threshold=0.4, offset=0).tolist() == [1, 2, 0]
    assert mmcv.nms(boxes, scores, iou_threshold=0.4, offset=1).tolist() == [1, 2]
    assert mmcv.nms(boxes[:0], scores[:0], iou_threshold=0.4, offset=1).tolist() == []


@pytest.mark.parametrize("weighted", [False, True])
def test_focal_loss(weighted):
    logits = torch.randn(4, 3, dtype=torch.float64, requires_grad=True)
    target = torch.tensor([0, 2, 1, 2 if weighted else 3])  # 3 is the background
    weight = torch.rand(3 * weighted, dtype=torch.float64)
    p = logits.sigmoid()
    expected = torch.where(
        F.one_hot(target, 4)[:, :3] == 1, -0.3 * (1 - p) ** 1.5 * p.log(), -0.7 * p**1.5 * (1 - p).log()
    )
    expected = expected * weight[target, None] if weighted else expected
    output, grad = torch.zeros_like(logits), torch.zeros_like(logits)
    with torch.no_grad():
        mmcv.sigmoid_focal_loss_forward(logits, target, weight, output, gamma=1.5, alpha=0.3)
        mmcv.sigmoid_focal_loss_backward(logits, target, weight, grad, gamma=1.5, alpha=0.3)
    torch.testing.assert_close((output, grad), (expected, *torch.autograd.grad(expected.sum(), logits)))


@pytest.mark.parametrize("with_bias", [False, True])
def test_modulated_convolution_with_whole_offsets_is_a_shifted_convolution(with_bias):
    sizes = (2, 4, 7, 9), (6, 2, 3, 2), (6 * with_bias,)
    image, weight, bias = (torch.randn(size, dtype=torch.float64, requires_grad=True) for size in sizes)
    below = F.pad(image, (0, 0, 0, 2))  # the image with its padding, one row up
    expected = F.conv2d(below, 0.5 * weight, bias if with_bias else None, (2, 1), 0, (1, 2), groups=2)
    offset = torch.zeros(2, 2 * 6 * 2, *expected.shape[2:], dtype=torch.float64)
    offset[:, ::2] = 1  # (dy, dx) for each tap
    mask, empty = torch.full_like(offset[:, ::2], 0.5), torch.empty(0)
    settings = {"kernel_h": 3, "kernel_w": 2, "stride_h": 2, "stride_w": 1, "pad_h": 1, "pad_w": 0, "dilation_h": 1}
    settings |= {"dilation_w": 2, "group": 2, "deformable_group": 2, "with_bias": with_bias}
    inputs, output, grad = (
        (image, weight, bias, empty, offset, mask),
        torch.empty_like(expected),
        torch.randn_like(expected),
    )
    buffers = [torch.zeros_like(tensor) for tensor in (image, weight, bias, offset, mask)]
    with torch.no_grad():
        mmcv.modulated_deform_conv_forward(*inputs, output, empty, **settings)
        mmcv.modulated_deform_conv_backward(*inputs, empty, *buffers, grad, **settings)
    torch.testing.assert_close(output, expected)
    grads = torch.autograd.grad(expected, (image, weight, bias), grad, materialize_grads=True)
    torch.testing.assert_close(buffers[:3], grads)
    assert buffers[3].any()
    torch.testing.assert_close((buffers[4] * mask).sum(), (buffers[1] * weight).sum())  # It is linear in each.
