import random

import pytest
import torch

from triton_deform import tuning
from triton_deform.cpu import maps
from triton_deform.ops import plans

triton = pytest.importorskip("triton")
interpreter = pytest.importorskip("triton.runtime.interpreter")
SAMPLERS = {"tables": maps.TableSampler, "sparse": maps.SparseSampler}


@pytest.fixture(params=["triton", "binned", "torch", *SAMPLERS])
def backend(request, monkeypatch):
    if request.param in SAMPLERS:  # PyTorch, through a sampler that such small calls would not get
        monkeypatch.setattr(maps, "choose", lambda problem, backward: SAMPLERS[request.param])
        monkeypatch.setattr(plans, "_plans", {})
    binned = request.param == "binned"
    with tuning.override(backward=tuning.Config(algorithm="binned") if binned else None):
        yield "triton" if binned else "torch" if request.param in SAMPLERS else request.param


@pytest.fixture(autouse=True)
def _poisoned(monkeypatch):
    """What a kernel fails to write stays NaN, or an index far outside every buffer."""
    new_empty = torch.Tensor.new_empty

    def poisoned(self, *args, **kwargs):
        tensor = new_empty(self, *args, **kwargs)
        if type(tensor) is not torch.Tensor or tensor.element_size() == 1:
            return tensor
        return tensor.fill_(torch.nan if tensor.is_floating_point() else torch.iinfo(tensor.dtype).max // 2)

    monkeypatch.setattr(torch.Tensor, "new_empty", poisoned)


@pytest.fixture(autouse=True)
def _quicker_interpreter(monkeypatch):
    """The interpreter patches the language again for every device function call, which takes half its time."""
    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_once(function):
        if id(function.__globals__) not in patched:
            patched.add(id(function.__globals__))
            return patch(function)

    def launch_afresh(*args, **kwargs):
        patched.clear()
        return launch(*args, **kwargs)

    monkeypatch.setattr(interpreter, "_patch_lang", patch_once)
    monkeypatch.setattr(interpreter.GridExecutor, "__call__", launch_afresh)


@pytest.fixture(autouse=True)
def shuffle_programs(monkeypatch):
    """Call it to run later launches' programs in another order. A GPU does that by itself.

    A simulator of compiled code has a `seed` for its schedule, and runs every test with a shuffled one.
    """
    if not triton.knobs.runtime.interpret:
        driver = triton.runtime.driver.active
        if not hasattr(driver, "seed"):
            return lambda: None
        driver.seed = 1
        return lambda: setattr(driver, "seed", driver.seed + 1)
    builder, order, shuffler = interpreter.interpreter_builder, [], random.Random(0)
    set_size, set_index = builder.set_grid_dim, builder.set_grid_idx

    def begin(x, y, z):
        order[:] = shuffler.sample(range(x), x)
        set_size(x, y, z)

    def shuffle():
        monkeypatch.setattr(builder, "set_grid_dim", begin)
        monkeypatch.setattr(builder, "set_grid_idx", lambda x, y, z: set_index(order[x], y, z))

    return shuffle
