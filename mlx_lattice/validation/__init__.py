"""Dense reference kernels, the self-check that uses them, and model summaries."""

from .catalogue import KernelType, ScaleSimTopologyType
from .doctor import self_check
from .profile import LayerSummary, Summary, summary

__all__ = ["KernelType", "LayerSummary", "ScaleSimTopologyType", "Summary", "self_check", "summary"]
