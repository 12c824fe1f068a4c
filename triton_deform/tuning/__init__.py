"""Choice of each call's kernel config: an override, stored results, a shipped table, a search or a heuristic."""

from triton_deform.kernels.config import Config
from triton_deform.tuning.selection import override, set_autotune, tune

__all__ = ["Config", "override", "set_autotune", "tune"]
