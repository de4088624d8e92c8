"""The few lazy, differentiable kernels that every op is made of. Internal."""

from . import machine
from .adam import adam_step
from .advice import LatticeWarning, warn
from .attention import attention
from .autodiff import define
from .backends import FLOATS
from .backends.metal import tuning
from .backends.metal.checked import Call, checked_together, passes, watching
from .backends.metal.variants import candidates, every_variant, runner
from .backends.norm import moved
from .backlog import note_pending, staying_lazy
from .channel import affine, constant, finish, moments, normalize, relu
from .dispatch import backend_info, backend_name, plan_ahead, use_backend
from .event import (
    Product,
    ReversedWeights,
    drawn_levels,
    event_product,
    event_update,
    random_product,
)
from .extension import geometry, native
from .gemm import gather_gemm
from .groups import AttentionGroups
from .join import concatenate, cut_like, forked, join_rows, split_rows
from .operands import (
    NO_EPILOGUE,
    Activation,
    AdamLaw,
    AttentionOptions,
    Dropping,
    Epilogue,
    Filters,
    PackedWeight,
    PositionBias,
    Running,
    Update,
    dense,
)
from .rowwise import activate, cross_entropy, dropout, prelu, row_norm, softmax
from .segment import gather_rows, sampled_dot, segment_max, segment_mean, segment_sum
from .tables import Array, Frozen, RandomStreams, RowMap, Segments, Table, check_offsets, int32
from .threads import refuse_if_forked, set_num_threads
from .values import (
    Identity,
    alias,
    graph_size,
    is_traced,
    known_same,
    may_be_in_transform,
    same_value,
    start_evaluating,
    to_numpy,
)

__all__ = [
    "FLOATS",
    "NO_EPILOGUE",
    "Activation",
    "AdamLaw",
    "Array",
    "AttentionGroups",
    "AttentionOptions",
    "Call",
    "Dropping",
    "Epilogue",
    "Filters",
    "Frozen",
    "Identity",
    "LatticeWarning",
    "PackedWeight",
    "PositionBias",
    "Product",
    "RandomStreams",
    "ReversedWeights",
    "RowMap",
    "Running",
    "Segments",
    "Table",
    "Update",
    "activate",
    "adam_step",
    "affine",
    "alias",
    "attention",
    "backend_info",
    "backend_name",
    "candidates",
    "check_offsets",
    "checked_together",
    "concatenate",
    "constant",
    "cross_entropy",
    "cut_like",
    "define",
    "dense",
    "drawn_levels",
    "dropout",
    "event_product",
    "event_update",
    "every_variant",
    "finish",
    "forked",
    "gather_gemm",
    "gather_rows",
    "geometry",
    "graph_size",
    "int32",
    "is_traced",
    "join_rows",
    "known_same",
    "machine",
    "may_be_in_transform",
    "moments",
    "moved",
    "native",
    "normalize",
    "note_pending",
    "passes",
    "plan_ahead",
    "prelu",
    "random_product",
    "refuse_if_forked",
    "relu",
    "row_norm",
    "runner",
    "same_value",
    "sampled_dot",
    "segment_max",
    "segment_mean",
    "segment_sum",
    "set_num_threads",
    "softmax",
    "split_rows",
    "start_evaluating",
    "staying_lazy",
    "to_numpy",
    "tuning",
    "use_backend",
    "warn",
    "watching",
]
