"""Switch the layers of existing models to triton_deform. No host library is imported."""

from triton_deform.integrations.enabling import disable, enable
from triton_deform.integrations.patching import patch, unpatch
from triton_deform.integrations.report import PatchReport

__all__ = ["PatchReport", "disable", "enable", "patch", "unpatch"]
