"""Named model shapes and realistic, seeded inputs. The tuner, the comparison and the tests share them."""

from triton_deform.workloads.generation import NOISE, Pattern, arguments, inputs
from triton_deform.workloads.notation import SYNTAX, parse, spell
from triton_deform.workloads.sizes import WORKLOADS, Workload

__all__ = ["NOISE", "SYNTAX", "WORKLOADS", "Pattern", "Workload", "arguments", "inputs", "parse", "spell"]
