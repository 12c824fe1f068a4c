"""The published architectures of the hosts that pip installs, with random weights. Nothing is downloaded."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import triton_deform

OBJECTS = 5

Loss = Callable[[Any], Tensor]  # of a model, on one batch with fixed labels


@dataclass(frozen=True)
class HostModel:
    packages: tuple[str, ...]
    gpu_image: tuple[int, int]  # the paper's
    build: Callable[[Tensor], tuple[nn.Module, Loss]]  # for a batch of images
    min_side: int = 1  # Some pick their queries among the pixels.
    side_step: int = 1
    infer: Callable[[Any, Tensor], Any] = lambda model, pixels: model(pixels)


def _boxes(pixels: Tensor) -> list[Tensor]:
    return [pixels.new_empty(OBJECTS, 4).uniform_(0.2, 0.6) for _ in pixels]


def _classes(pixels: Tensor) -> list[Tensor]:
    return [pixels.new_zeros(OBJECTS, dtype=torch.long) for _ in pixels]


def _detection_loss(pixels: Tensor) -> Loss:
    labels = [
        {"class_labels": each, "boxes": boxes} for each, boxes in zip(_classes(pixels), _boxes(pixels), strict=True)
    ]
    return lambda model: model(pixels, labels=labels).loss


def _deformable_detr(pixels: Tensor) -> tuple[nn.Module, Loss]:
    import transformers as hf

    config = hf.DeformableDetrConfig(backbone_config=hf.ResNetConfig(out_indices=[2, 3, 4]))
    return hf.DeformableDetrForObjectDetection(config), _detection_loss(pixels)


def _rt_detr_v2(pixels: Tensor) -> tuple[nn.Module, Loss]:
    import transformers as hf

    return hf.RTDetrV2ForObjectDetection(hf.RTDetrV2Config()), _detection_loss(pixels)


def _mask2former(pixels: Tensor) -> tuple[nn.Module, Loss]:
    import transformers as hf

    config = hf.Mask2FormerConfig(backbone_config=hf.SwinConfig(out_indices=[1, 2, 3, 4]))
    masks = [pixels.new_empty(OBJECTS, *pixels.shape[2:]).bernoulli_(0.2) for _ in pixels]
    labels = {"mask_labels": masks, "class_labels": _classes(pixels)}
    return hf.Mask2FormerForUniversalSegmentation(config), lambda model: model(pixels, **labels).loss


def _ultralytics(pixels: Tensor) -> tuple[nn.Module, Loss]:
    os.environ.setdefault("YOLO_OFFLINE", "1")  # It would look for a network, to send telemetry.
    from ultralytics.nn.tasks import RTDETRDetectionModel

    detector: Any = RTDETRDetectionModel("rtdetr-l.yaml", nc=80, verbose=False)
    detector.nc = 80
    images = torch.arange(len(pixels), device=pixels.device).repeat_interleave(OBJECTS)
    batch = {
        "img": pixels,
        "batch_idx": images,
        "cls": torch.cat(_classes(pixels)),
        "bboxes": torch.cat(_boxes(pixels)),
    }
    return detector, lambda model: model.loss(batch)[0]


def _rfdetr(pixels: Tensor) -> tuple[nn.Module, Loss]:
    precision = torch.get_float32_matmul_precision()
    from rfdetr import RFDETRNano
    from rfdetr.models.lwdetr import build_criterion_and_postprocessors

    torch.set_float32_matmul_precision(precision)  # The import lowers it for the whole process.
    context: Any = RFDETRNano(pretrain_weights=None, device="cpu").model
    criterion: Any = build_criterion_and_postprocessors(context.args)[0]
    labels = [{"labels": each, "boxes": boxes} for each, boxes in zip(_classes(pixels), _boxes(pixels), strict=True)]
    return context.model, lambda model: torch.stack([*criterion(model(pixels, labels), labels).values()]).sum()


def _mmdet_samples(pixels: Tensor) -> list[Any]:
    from mmdet.structures import DetDataSample
    from mmengine.structures import InstanceData

    sizes = dict.fromkeys(("img_shape", "batch_input_shape"), tuple(pixels.shape[2:]))
    corners = pixels.new_tensor([[10, 20, 40, 60]]) * torch.arange(1, OBJECTS + 1, device=pixels.device)[:, None] / 3
    return [
        DetDataSample(metainfo=sizes, gt_instances=InstanceData(bboxes=corners, labels=each))
        for each in _classes(pixels)
    ]


def _mmdet(pixels: Tensor) -> tuple[nn.Module, Loss]:
    """On a GPU the unpatched model needs a compiled mmcv, or it would run our plain operator too."""
    from mmcv.utils import ext_loader

    try:
        ext_loader.load_ext("_ext", [])
    except ImportError:
        triton_deform.compat.install("mmcv._ext")
    import mmdet
    from mmdet import registry
    from mmengine import Config, MMLogger, init_default_scope

    MMLogger.get_current_instance().setLevel("ERROR")  # It would list every parameter.
    init_default_scope("mmdet")
    config = Config.fromfile(Path(mmdet.__file__).parent / ".mim/configs/dino/dino-4scale_r50_8xb2-12e_coco.py")
    config.model.backbone.init_cfg = None  # It names weights to download.
    detector, samples = registry.MODELS.build(config.model), _mmdet_samples(pixels)
    detector.init_weights()
    return detector, lambda model: model.parse_losses(model(pixels, samples, mode="loss"))[0]


_TRANSFORMERS = ("transformers", "scipy")
MODELS = {
    "deformable-detr": HostModel(_TRANSFORMERS, (800, 1333), _deformable_detr),
    "rt-detr-v2": HostModel(_TRANSFORMERS, (640, 640), _rt_detr_v2, min_side=128, side_step=32),
    "mask2former": HostModel(_TRANSFORMERS, (1024, 1024), _mask2former),
    "ultralytics-rt-detr-l": HostModel(("ultralytics", "scipy"), (640, 640), _ultralytics, min_side=128, side_step=32),
    "rfdetr-nano": HostModel(("rfdetr", "scipy"), (384, 384), _rfdetr, min_side=128, side_step=32),
    "mmdet-dino": HostModel(
        ("mmdet", "mmcv"),
        (800, 1333),
        _mmdet,
        min_side=224,
        infer=lambda model, pixels: model(pixels, _mmdet_samples(pixels)),
    ),
}
