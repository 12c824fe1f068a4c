"""Who is compared. An implementation turns a case's inputs into a call without arguments."""

import functools
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import triton_deform
from triton_deform.comparison.cases import Case, Data, Inputs
from triton_deform.comparison.formulations import Formulation, seen_queries
from triton_deform.comparison.peers import GRID_SAMPLE, PEERS, Kernel, Levels, Peer
from triton_deform.geometry import tap_positions
from triton_deform.kernels.config import ALGORITHMS
from triton_deform.problem import AGGREGATION, DCN, FUSED, PLAIN, SCA, TSA, Tensors
from triton_deform.workloads import arguments

OURS = "triton_deform"
COMPILED, DETERMINISTIC = "+compile", "+deterministic"
FORCED = {f"+{algorithm}": algorithm for algorithm in ALGORITHMS}  # ours, with the value gradient's algorithm chosen


class Calls(NamedTuple):
    whole: Callable[[], Tensor]
    capturable: Callable[[], Tensor]  # the same, less any step that waits for the GPU


Binder = Callable[[Inputs], Calls]
Results = dict[str, Tensor]
Step = Callable[[], Results]


@dataclass(frozen=True)
class Implementation:
    base: str  # OURS or a peer's name
    mode: str = ""

    @property
    def name(self) -> str:
        return self.base + self.mode

    @property
    def peer(self) -> Peer | None:
        return PEERS.get(self.base)

    def binder(self, case: Case, module: nn.Module | None) -> Binder:
        if self.peer is not None:
            return formulate(case, module, self.peer, self.peer.load(), self.mode)
        problem = case.problem
        operator = _dressed(case, getattr(triton_deform, problem.operator) if module is None else module, self.mode)

        def bind(inputs: Inputs) -> Calls:
            if module is None:
                args, options = arguments(problem, Tensors._make(map(inputs.get, Tensors._fields)))
            else:
                shapes = "input_spatial_shapes" if problem.operator == FUSED else "spatial_shapes"
                args, options = (), {**inputs, shapes: problem.shapes}
            call = functools.partial(operator, *args, **options)
            if problem.window is not None:
                return Calls(*[lambda: call().flatten(1, 2)] * 2)
            return Calls(call, call)

        return bind


def implementations(case: Case, peers: Iterable[str], modes: Collection[str] = ()) -> list[Implementation]:
    """Ours and then the peers, each also in those of the `modes` that apply to it."""
    chosen = [Implementation(OURS)]
    if case.backward and case.interface != "module":
        chosen += [Implementation(OURS, mode) for mode in (DETERMINISTIC, *FORCED) if mode in modes]
    if COMPILED in modes and case.interface == "module":
        chosen.append(Implementation(OURS, COMPILED))
    for name in peers:
        if PEERS[name].takes_logits and case.interface != "op" and not case.problem.traits.softmax:
            continue  # Its kernel has a softmax that this operator lacks.
        chosen.append(Implementation(name))
        # A lone kernel has nothing to fuse.
        if COMPILED in modes and (case.interface != "op" or name == GRID_SAMPLE.name):
            chosen.append(Implementation(name, COMPILED))
    return chosen


def adapt(case: Case, peer: Peer, inputs: Inputs) -> Inputs:
    """The plain operator's inputs in the form that a peer's kernel wants, so that it is not timed converting them."""
    if case.interface != "op":
        return inputs
    value, weights = inputs["value"], inputs["logits"]
    levels = Levels(case.problem, value.device)
    shape = (*weights.shape[:3], levels.count, levels.step)
    weights = weights.log() if peer.takes_logits else weights
    weights = weights.to(value.dtype if peer.narrow_weights else case.problem.compute_dtype)
    locations = inputs["offsets"].to(case.problem.compute_dtype)
    return {"value": value, "offsets": locations.reshape(*shape, 2), "logits": weights.reshape(shape)}


def formulate(case: Case, module: nn.Module | None, peer: Peer, kernel: Kernel, mode: str = "") -> Binder:
    """A plain kernel inside the PyTorch steps that the case's interface needs."""
    problem, operator = case.problem, case.problem.operator
    steps = Formulation(peer, kernel, Levels(problem, problem.device))
    methods: dict[str, Any]
    if module is None:
        methods = {
            PLAIN: steps.plain,
            FUSED: steps.fused,
            TSA: steps.temporal,
            SCA: steps.spatial,
            AGGREGATION: steps.aggregation,
        }
        if (window := problem.window) is not None:
            like = torch.empty(0, dtype=problem.compute_dtype, device=problem.device)
            taps = tap_positions(window, problem.queries, problem.grid[1], problem.offset_scale, like)[:, None]
            methods[DCN] = functools.partial(steps.convolution, taps, problem.offset_scale)
    else:
        methods = {FUSED: steps.detr_layer, TSA: steps.temporal_layer, SCA: steps.spatial_layer}
    function = _dressed(case, methods[operator], mode)

    def bind(inputs: Inputs) -> Calls:
        call = functools.partial(function, *([] if module is None else [module]), **inputs)
        if operator != SCA:
            return Calls(call, call)

        def find() -> list[Tensor]:
            return seen_queries(inputs["visible"] if module is None else inputs["bev_mask"].any(-1).transpose(0, 1))

        return Calls(lambda: call(seen=find()), functools.partial(call, seen=find()))

    return bind


def prepare(case: Case, data: Data, bind: Binder) -> list[Step]:
    """The whole and the capturable step on a copy of the inputs. Each returns the output and any gradients."""
    inputs = {name: tensor.clone() for name, tensor in data.inputs.items()}
    leaves = {name: tensor.requires_grad_() for name, tensor in inputs.items() if case.differentiates(name)}
    leaves.update(() if data.module is None else data.module.named_parameters())
    sources, grad_out = list(leaves.values()), data.grad_out.clone() if case.backward else None

    def step(call: Callable[[], Tensor]) -> Results:
        out = call()
        if grad_out is None:
            return {"out": out}
        grads = torch.autograd.grad(out, sources, grad_out, materialize_grads=True)
        return {"out": out.detach(), **dict(zip(leaves, grads, strict=True))}

    return [functools.partial(step, call) for call in bind(inputs)]


def _dressed(case: Case, function: Callable[..., Tensor], mode: str) -> Callable[..., Tensor]:
    """Add autocast, for a module in half precision, and compilation."""
    device, dtype = case.device, case.problem.dtypes[0]

    def under_autocast(*args: Any, **options: Any) -> Tensor:
        with torch.autocast(device, dtype, cache_enabled=False):  # Cached casts would outlive a captured call.
            return function(*args, **options)

    dressed = under_autocast if case.interface == "module" and case.half else function
    if mode != COMPILED:
        return dressed
    torch.compiler.reset()  # Past a few variants of one function, Dynamo would quietly run it eagerly.
    return torch.compile(dressed, dynamic=False)
