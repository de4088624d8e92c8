"""Sparse matrices times mostly-zero events, at a cost that follows the active events."""

from .compressed import CSC, CSR, FixedNumPerPost, FixedNumPerPre
from .functional import csr_matmat, csr_matvec
from .implicit import JITCNormal, JITCScalar, JITCUniform, jits_to_csr
from .matrix import BinaryArray
from .structure import (
    coo2csr,
    coo_to_csc_index,
    csc_to_csr_index,
    csr_to_coo_index,
    csr_to_csc_index,
)
from .surrogates import spike

__all__ = [
    "CSC",
    "CSR",
    "BinaryArray",
    "FixedNumPerPost",
    "FixedNumPerPre",
    "JITCNormal",
    "JITCScalar",
    "JITCUniform",
    "coo2csr",
    "coo_to_csc_index",
    "csc_to_csr_index",
    "csr_matmat",
    "csr_matvec",
    "csr_to_coo_index",
    "csr_to_csc_index",
    "jits_to_csr",
    "spike",
]
