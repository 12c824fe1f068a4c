"""Prove that a replacement computes what a host's layer does, by running both on a twin of the layer.

The twin has the layer's class and settings, and new random fp64 weights on the CPU. So the proof holds whatever the
real weights are and wherever they live, and the real layer never runs.
"""

import inspect
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from triton_deform import compat
from triton_deform.integrations.kinds import Call, Kind, Unsupported, noise
from triton_deform.integrations.screening import VOCABULARY, screen
from triton_deform.integrations.switching import replacement

PROJECTIONS = ("sampling_offsets", "attention_weights", "value_proj", "output_proj")
TOLERANCE = 1e-5  # relative; it admits a host that samples in fp32


def prove(layer: nn.Module, kind: Kind) -> None:
    """Raise `Unsupported` unless `kind` gives the layer's results and gradients."""
    parts = [layer]
    if kind.absorbs in layer._modules:
        parts.append(inner := layer.get_submodule(str(kind.absorbs)))
        hooks = inner._forward_hooks, inner._forward_pre_hooks, inner._backward_hooks, inner._backward_pre_hooks
        if any(hooks) or "forward" in vars(inner):
            raise Unsupported(f"its `{kind.absorbs}` has hooks or a forward of its own, which would no longer run")
    extensions = [extension for part in parts for extension in screen(part)]
    host = inspect.unwrap(type(layer).forward)
    ours, names = replacement(host, kind), inspect.signature(host).parameters
    with _sandbox(extensions):
        try:
            twin = _twin(layer)
            calls = [{name: call[name] for name in call if name in names} for call in kind.calls(twin)]
            for call in calls:
                try:
                    expected = _results(host, twin, call)
                except Exception:
                    if call.keys().isdisjoint(kind.may_fail):
                        raise
                else:
                    _compare(_results(ours, twin, call), expected)
        except Unsupported:
            raise
        except Exception as error:  # A host's code may raise anything.
            raise Unsupported(f"a trial call raised {type(error).__name__}: {error}") from error


@contextmanager
def _sandbox(extensions: list[Any]) -> Iterator[None]:
    """Seeded, on the CPU and with gradients, whatever the caller's modes. The caller's random state is kept."""
    with ExitStack() as stack:
        for context in (
            torch.random.fork_rng(devices=[]),
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.device("cpu"),
            torch.autocast("cpu", enabled=False),
            warnings.catch_warnings(),
        ):
            stack.enter_context(context)  # type: ignore[arg-type]
        warnings.simplefilter("ignore")
        torch.default_generator.manual_seed(0)
        for extension in extensions:  # The CUDA extensions do not run on a CPU.
            entry_points = {
                "ms_deform_attn_forward": compat.ms_deform_attn_forward,
                "ms_deform_attn_backward": _backward,
            }
            compat.assign(stack, vars(extension), **entry_points)
        yield


def _backward(*args: Any, **kwargs: Any) -> Any:
    has_buffers = len(args) > 7
    return (compat.mmcv_ms_deform_attn_backward if has_buffers else compat.ms_deform_attn_backward)(*args, **kwargs)


def _twin(layer: nn.Module) -> nn.Module:
    twin = object.__new__(type(layer))
    nn.Module.__init__(twin)
    vars(twin).update({name: item for name, item in vars(layer).items() if name not in vars(twin)})
    for name, buffer in layer.named_buffers(recurse=False):
        twin.register_buffer(name, noise(*buffer.shape))
    for name, child in layer._modules.items():
        if child is not None and name in PROJECTIONS:
            twin.add_module(name, _linear(name, child))
        elif name == "dropout":
            twin.add_module(name, nn.Softsign())  # It shows where dropout is applied.
        elif child is not None and name in VOCABULARY:
            twin.add_module(name, _twin(child))
    return twin


def _linear(name: str, projection: nn.Module) -> nn.Linear:
    """A new layer of the same widths. The real one may be quantised, sharded or inside an adapter."""
    sized: list[Any] = [module for module in projection.modules() if hasattr(module, "out_features")]
    if not sized:
        raise Unsupported(f"its `{name}` is not a linear layer")
    first, last = sized[0], sized[0 if hasattr(projection, "out_features") else -1]
    linear = nn.Linear(first.in_features, last.out_features, dtype=torch.float64)
    if name == "sampling_offsets":
        with torch.no_grad():
            linear.bias[::5] *= 10 * linear.in_features**0.5  # Some points go far, as trained ones do.
    return linear


def _results(forward: Callable[..., Any], twin: nn.Module, call: Call) -> dict[str, Tensor]:
    """The outputs, and the gradient of every input and parameter."""
    inputs = {
        name: item.clone().requires_grad_()
        for name, item in call.items()
        if isinstance(item, Tensor) and item.is_floating_point()
    }
    returned = forward(twin, **(call | inputs))
    outputs = returned if isinstance(returned, tuple) else (returned,)
    sources = inputs | dict(twin.named_parameters())
    cotangents = [torch.arange(output.numel()).view(output.shape).cos().to(output) for output in outputs]
    grads = torch.autograd.grad(outputs, list(sources.values()), cotangents, materialize_grads=True)
    labels = [f"output {index}" for index in range(len(outputs))] if returned is outputs else ["output"]
    labels += [f"gradient of {name}" for name in sources]
    return dict(zip(labels, (*outputs, *grads), strict=True))


def _compare(actual: dict[str, Tensor], expected: dict[str, Tensor]) -> None:
    if actual.keys() != expected.keys():
        raise Unsupported("it returns other things than the original")
    for label, want in expected.items():
        got = actual[label]
        if got.shape != want.shape or not (got - want).norm() <= TOLERANCE * want.norm():
            raise Unsupported(f"it computes something else than the original: its {label} differs on a trial call")
