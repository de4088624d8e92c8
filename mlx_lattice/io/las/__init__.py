"""LAS, LAZ and COPC. laspy knows the header and the point formats, and lazrs compresses.

The variable-length records and the extra bytes are handled here, because laspy drops or garbles
what it does not expect of them.
"""

from .reader import read
from .writer import write

__all__ = ["NAMES", "read", "write"]

NAMES = r"(?!_$)([ -~]{1,32}|[^\0]{1,8}|[ -\u07ff]{1,16})"
"""Those that are sure to fit 32 bytes."""
