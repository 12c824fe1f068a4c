"""Switch the layers of an existing model to triton_deform. No host library is imported."""

from triton_deform.integrations.patching import PatchReport, patch, unpatch

__all__ = ["PatchReport", "patch", "unpatch"]
