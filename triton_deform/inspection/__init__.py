"""See where any model samples. Only drawing needs matplotlib."""

from triton_deform.inspection.pictures import draw_sampling
from triton_deform.inspection.sampling import record_sampling

__all__ = ["draw_sampling", "record_sampling"]
