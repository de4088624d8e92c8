from enum import Enum

__all__ = ["ALL_WEIGHT_IS_KRSC", "FILTER_HWIO", "SPCONV_USE_DIRECT_TABLE", "ConvAlgo"]

ALL_WEIGHT_IS_KRSC, FILTER_HWIO, SPCONV_USE_DIRECT_TABLE = True, False, True


class ConvAlgo(Enum):
    Native = 0
    MaskImplicitGemm = 1
    MaskSplitImplicitGemm = 2
