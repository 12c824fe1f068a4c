"""Comparisons of triton_deform with other implementations: time, peak memory and error."""

from triton_deform.comparison.recorded import compare
from triton_deform.comparison.results import Row

__all__ = ["Row", "compare"]
