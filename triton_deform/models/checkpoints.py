"""Weights from transformers' DETR and Deformable DETR."""

import re
from typing import Any

from triton_deform.functional import Backend
from triton_deform.models.config import DetectorConfig
from triton_deform.models.detector import Detector

# How the name of one of our parameters becomes transformers'. The rules apply in order.
_RENAMES = (
    (r"^features\.backbone", "model.backbone.model"),
    (r"^features\.level_embedding", "model.level_embed"),
    (r"^(encoder\.\d+)\.image_", r"\1.query_"),
    (r"^(encoder|decoder)\.", r"model.\1.layers."),
    (r"\.query_attention", ".self_attn"),
    (r"\.query_norm", ".self_attn_layer_norm"),
    (r"\.image_attention", ".encoder_attn"),
    (r"\.image_norm", ".encoder_attn_layer_norm"),
    (r"feed_forward\.mlp\.0", "mlp.fc1"),
    (r"feed_forward\.mlp\.2", "mlp.fc2"),
    (r"feed_forward\.norm", "final_layer_norm"),
    (r"^norm", "model.decoder.layernorm"),
    (r"^queries\.embedding", "model.query_position_embeddings.weight"),
    (r"^queries\.point", "model.reference_points"),
    (r"^queries\.prepare\.0", "model.enc_output"),
    (r"^queries\.prepare\.1", "model.enc_output_norm"),
    (r"^queries\.box_to_query\.0", "model.pos_trans"),
    (r"^queries\.box_to_query\.1", "model.pos_trans_norm"),
    (r"\.box\.2", ".box.1"),
    (r"\.box\.4", ".box.2"),
)
_RENAMES_BY_TYPE = {
    "detr": (
        (r"^features\.projections\.0\.0", "model.input_projection"),
        (r"^heads\.0\.classes", "class_labels_classifier"),
        (r"^heads\.0\.box", "bbox_predictor.layers"),
    ),
    "deformable_detr": (
        (r"^features\.projections", "model.input_proj"),
        (r"^heads\.(\d+)\.classes", r"class_embed.\1"),
        (r"^heads\.(\d+)\.box", r"bbox_embed.\1.layers"),
    ),
}


def load_pretrained(name: str, backend: Backend = "auto") -> tuple[Detector, dict[int, str]]:
    """A detector in eval mode and its class names, from a model on the Hugging Face hub or in a folder."""
    from transformers import AutoModelForObjectDetection  # Only this function needs it, and it is slow to import.

    source = AutoModelForObjectDetection.from_pretrained(name)
    return from_transformers(source, backend), source.config.id2label


def from_transformers(source: Any, backend: Backend = "auto") -> Detector:
    """A copy, on the CPU and in eval mode, of a `DetrForObjectDetection` or `DeformableDetrForObjectDetection`."""
    detector, weights = Detector(_config(source.config, backend)), source.state_dict()
    state = {}
    for ours in detector.state_dict():
        theirs = ours.replace("queries.head", f"heads.{detector.config.decoder_layers}")
        for pattern, replacement in (*_RENAMES, *_RENAMES_BY_TYPE[source.config.model_type]):
            theirs = re.sub(pattern, replacement, theirs)
        if theirs not in weights:
            raise ValueError(f"source must be a model for object detection, got a {type(source).__name__}: no {theirs}")
        # transformers ranks proposals by the first class alone.
        state[ours] = weights[theirs][:1] if ours.startswith("queries.head.classes") else weights[theirs]
    detector.load_state_dict(state)
    return detector.eval()


def _config(source: Any, backend: Backend) -> DetectorConfig:
    def require(owner: Any, name: str, *allowed: Any) -> None:
        if (value := getattr(owner, name)) not in allowed:
            raise ValueError(f"the model's {name} must be {' or '.join(map(repr, allowed))}, got {value!r}")

    require(source, "model_type", *_RENAMES_BY_TYPE)
    require(source.backbone_config, "model_type", "timm_backbone")
    require(source, "position_embedding_type", "sine")
    require(source, "activation_function", "relu")
    require(source, "dilation", False)
    require(source, "decoder_attention_heads", source.encoder_attention_heads)
    require(source, "decoder_ffn_dim", source.encoder_ffn_dim)
    stages = tuple(source.backbone_config.out_indices)
    options: dict[str, Any] = {"deformable": False, "levels": 1, "stages": stages[-1:]}
    options["num_queries"] = source.num_queries
    if source.model_type == "deformable_detr":
        require(source, "decoder_n_points", source.encoder_n_points)
        options |= {"deformable": True, "levels": source.num_feature_levels, "stages": stages}
        options |= {"points": source.encoder_n_points, "refine": source.with_box_refine}
        if source.two_stage:
            options |= {"queries": "proposals", "num_queries": source.two_stage_num_proposals}
    return DetectorConfig(
        classes=source.num_labels,
        backbone=source.backbone_config.backbone,
        frozen_norm=True,
        width=source.d_model,
        heads=source.encoder_attention_heads,
        feed_forward=source.encoder_ffn_dim,
        encoder_layers=source.encoder_layers,
        decoder_layers=source.decoder_layers,
        dropout=source.dropout,
        backend=backend,
        **options,
    )
