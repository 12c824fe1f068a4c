"""One detector for DETR, Deformable DETR, DAB-DETR and DN-DETR."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from triton_deform.models.boxes import Target, stack_targets
from triton_deform.models.config import DetectorConfig
from triton_deform.models.denoising import Denoising
from triton_deform.models.features import Features, Memory
from triton_deform.models.heads import Head, Prediction
from triton_deform.models.layers import DecoderLayer, EncoderLayer
from triton_deform.models.queries import SOURCES, AnchorQueries, Queries


class Output(NamedTuple):
    layers: list[Prediction]  # one for each decoder layer
    denoised: list[Prediction]  # the same for the denoising queries, or empty
    proposals: Prediction | None  # of the two-stage variant: one box for each token, with the one class "object"

    @property
    def final(self) -> Prediction:
        return self.layers[-1]


class Detector(nn.Module):
    def __init__(self, config: DetectorConfig, *, pretrained_backbone: bool = False) -> None:
        super().__init__()
        self.config = config
        self.features = Features(config, pretrained_backbone)
        self.encoder = nn.ModuleList(EncoderLayer(config) for _ in range(config.encoder_layers))
        self.queries = SOURCES[config.queries](config)
        self.decoder = nn.ModuleList(DecoderLayer(config) for _ in range(config.decoder_layers))
        self.norm = nn.Identity() if config.deformable else nn.LayerNorm(config.width)
        self.heads = nn.ModuleList(
            Head(config.width, config.classes, config.deformable, sized=layer > 0 or config.queries != "learned")
            for layer in range(config.decoder_layers if config.refine else 1)
        )
        self.denoising = Denoising(config) if config.denoising_groups else None

    def forward(self, images: Tensor, padding: Tensor | None = None, targets: Sequence[Target] | None = None) -> Output:
        """Detect objects in `images` (B, 3, H, W).

        Args:
            padding: (B, H, W), true to the right of each image and below it.
            targets: read only to make denoising queries, which exist only in training mode.
        """
        memory = self.encode(self.features(images, padding))
        queries = self.queries(memory)
        if self.denoising is None or not self.training:
            return Output(self.decode(queries, memory), [], queries.proposals)
        if targets is None:
            raise ValueError("a detector with denoising_groups needs targets in training mode. To detect, call eval()")
        objects = stack_targets(targets, len(images), self.config.classes, images.device)
        queries, allowed = self.denoising(queries, objects)
        layers, count = self.decode(queries, memory, allowed), self.config.num_queries
        return Output([p.select(slice(count)) for p in layers], [p.select(slice(count, None)) for p in layers], None)

    def encode(self, memory: Memory) -> Memory:
        """Each token's reference point is its own centre."""
        references = torch.cat(memory.centres(), 1) if self.config.deformable else None
        for layer in self.encoder:
            memory = memory._replace(tokens=layer(memory.tokens, memory.position, references, memory))
        return memory

    def decode(self, queries: Queries, memory: Memory, allowed: Tensor | None = None) -> list[Prediction]:
        x, position, references, _ = queries
        predictions = []
        for index, layer in enumerate(self.decoder):
            if isinstance(self.queries, AnchorQueries):
                assert references is not None
                position = self.queries.position(references, x, index)
            x = layer(x, position, references, memory, allowed)
            predictions.append(self.heads[index if self.config.refine else 0](self.norm(x), references))
            if self.config.refine:  # Detached, so that each layer learns its own correction.
                references = predictions[-1].boxes.detach()
        return predictions
