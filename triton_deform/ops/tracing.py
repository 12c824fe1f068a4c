"""What a tracer records: the opaque operator, or standard operators for ONNX."""

from dataclasses import replace

import torch
from torch import Tensor

from triton_deform import reference
from triton_deform.checks import describe
from triton_deform.ops.library import forward_op
from triton_deform.problem import Options, Tensors


def trace(tensors: Tensors, options: Options) -> Tensor:
    if not torch.onnx.is_in_onnx_export():
        return forward_op(*tensors, *options)
    sizes = options.sizes if tensors.shapes is None else tensors.shapes.flatten().tolist()
    shapes = tuple(zip(sizes[::2], sizes[1::2], strict=True))
    return reference.attend(replace(describe(tensors, options), shapes=shapes), tensors)
