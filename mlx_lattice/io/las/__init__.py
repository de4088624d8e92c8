"""LAS, LAZ and COPC. laspy knows the header and the point formats, and lazrs compresses.

The variable-length records and the extra bytes are handled here, because laspy drops or garbles
what it does not expect of them.
"""

from .reader import read
from .writer import write

__all__ = ["read", "write"]
