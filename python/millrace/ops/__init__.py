"""The engine's operators, on the tensors of PyTorch or of any other library with DLPack.

An operator is prepared once. A call checks its tensors and queues the work on PyTorch's current
stream; it copies and allocates nothing on the device.
"""

from ._attention import Attention, CacheWrite, Plan, PlanSequence
from ._context import Context
from ._dlpack import Tensor
from ._linear import Linear, Rows
from ._matrix import Matrix
from ._operator import Norm

__all__ = [
    "Attention",
    "CacheWrite",
    "Context",
    "Linear",
    "Matrix",
    "Norm",
    "Plan",
    "PlanSequence",
    "Rows",
    "Tensor",
]
