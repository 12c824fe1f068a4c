"""A compact DETR family and BEVFormer's encoder on `triton_deform.nn`. It needs the extra `triton-deform[models]`."""

from triton_deform.inspection import draw_sampling, record_sampling
from triton_deform.models.bev_encoder import BevEncoder, BevFrame
from triton_deform.models.bev_grid import BevGrid
from triton_deform.models.boxes import Target
from triton_deform.models.checkpoints import from_transformers, load_pretrained
from triton_deform.models.config import VARIANTS, DetectorConfig
from triton_deform.models.detector import Detector
from triton_deform.models.features import pad_images
from triton_deform.models.heads import Detections, detect
from triton_deform.models.loss import Weights, set_loss
from triton_deform.models.position import SinePositionEmbedding

__all__ = [
    "VARIANTS",
    "BevEncoder",
    "BevFrame",
    "BevGrid",
    "Detections",
    "Detector",
    "DetectorConfig",
    "SinePositionEmbedding",
    "Target",
    "Weights",
    "detect",
    "draw_sampling",
    "from_transformers",
    "load_pretrained",
    "pad_images",
    "record_sampling",
    "set_loss",
]
