"""What makes an op, or a list of roles, invalid beyond its syntax."""

import math
from collections.abc import Sequence

from ..core.records import Form
from ..core.window import KernelSpec
from .plan import PlanArgument, PlanOperation, ValueType, require

LAYOUTS = {
    "conv3d": "conv3d_o_xyz_i",
    "linear": "linear_o_i",
    "embedding": "embedding_n_c",
    "channel": "channel_c",
    "bias": "bias_c",
}
SPARSE_ROLES = ("sparse_coords", "sparse_features", "sparse_active")

_FLOATS = ("f16", "f32")
_COORDS, _FEATURES, _COUNT = ((None, 4), ("i32",)), ((None, None), _FLOATS), ((1,), ("i32",))
_INDICES = (None,), ("i32",)
# The shape and dtypes of a tensor, by its name in the contract. Any other is a feature matrix.
_TENSORS: dict[str, tuple[tuple[int | None, ...], tuple[str, ...]]] = {
    "coords": _COORDS,
    "active": _COUNT,
    "active_rows": _COUNT,
    "point_active_rows": _COUNT,
    "points": ((None, 3), _FLOATS),
    "batch_indices": _INDICES,
}
_FAMILIES = {"bias": "bias", "scale": "channel", "mean": "channel", "var": "channel"}
_WEIGHT_FAMILIES = {"linear": "linear", "embedding_lookup": "embedding"}
# The values of an op that must share one dtype.
_SAME_DTYPE = {
    "sparse.make": ("features", "result"),
    "sparse.with_features": ("features", "result"),
    "sparse.decompose": ("input", "features"),
    "sparse.cat": ("lhs", "rhs", "result"),
    "voxelize": ("features", "result"),
    "devoxelize": ("voxels", "result"),
    **dict.fromkeys(
        (
            "sparse.reindex",
            "global_pool",
            "linear",
            "activation",
            "batch_norm",
            "layer_norm",
            "rms_norm",
            "elementwise",
            "softmax",
        ),
        ("input", "result"),
    ),
}


def _check_tensor(
    name: str, declared: ValueType, shape: tuple[int | None, ...], dtypes: tuple[str, ...]
) -> None:
    wanted = ", ".join("*" if size is None else str(size) for size in shape)
    fits = declared.kind == "tensor" and declared.admits(shape) and declared.dtype in dtypes
    require(
        fits,
        f"{name} must be a rank-{len(shape)} [{wanted}] tensor of {' or '.join(dtypes)}, got "
        f"{declared}",
    )


def _check_values(op: PlanOperation) -> dict[str, ValueType]:
    definition, name = op.definition, op.definition.name
    operands = [operand for operand in definition.operands if operand.kind == "ssa"]
    least = sum(not operand.optional for operand in operands)
    counts = f"{least} or {len(operands)}" if least < len(operands) else least
    require(
        least <= len(op.operands) <= len(operands),
        f"it takes {counts} operands, got {len(op.operands)}",
    )
    require(
        len(op.results) == len(definition.results),
        f"it has {len(definition.results)} results, got {len(op.results)}",
    )
    kinds = {value.name: value.type for value in operands} | {
        value.name: value.type for value in definition.results
    }
    types = op.by_operand(op.operand_types) | dict(
        zip((value.name for value in definition.results), op.result_types)
    )
    for role, declared in types.items():
        require(declared.kind == kinds[role], f"{role} must be a {kinds[role]}, got {declared}")
        if declared.kind == "tensor":
            indices = (name, role) == ("embedding_lookup", "input")
            _check_tensor(role, declared, *(_INDICES if indices else _TENSORS.get(role, _FEATURES)))
        elif declared.kind == "weight" and name != "weight":
            family = _FAMILIES.get(role) or _WEIGHT_FAMILIES.get(name, "conv3d")
            require(
                declared.family == family,
                f"{role} must be of family {family}, got {declared.family}",
            )
    alike = {role: types[role].dtype for role in _SAME_DTYPE.get(name, ())}
    require(
        len(set(alike.values())) <= 1,
        f"{' and '.join(alike)} must have one dtype, got {', '.join(alike.values())}",
    )
    per_row = [role for role in ("coords", "points", "features", "batch_indices") if role in types]
    rows = {types[role].shape[0] for role in per_row} - {None}
    require(len(rows) <= 1, f"{' and '.join(per_row)} must have equal row counts, got {rows}")
    return types


def _check_weight(op: PlanOperation) -> None:
    family, layout, packing = op.result_types[0].family, op.attrs["layout"], op.attrs["packing"]
    require(op.attrs["storage_key"], "storage_key is empty")
    require(
        family in LAYOUTS, f"the weight family must be one of {', '.join(LAYOUTS)}, got {family}"
    )
    require(
        layout == LAYOUTS[family], f"family {family} has layout {LAYOUTS[family]}, got {layout}"
    )
    dtype = op.result_types[0].dtype
    require(packing.kind != "dense" or dtype in _FLOATS, f"only a packed weight may be {dtype}")
    if packing.kind != "dense":
        require(family in ("conv3d", "linear"), f"a weight of family {family} cannot be packed")
        require(
            isinstance(packing.group_size, int) and packing.group_size > 0,
            "group_size must be positive",
        )
        require(
            packing.scale_dtype in _FLOATS,
            f"scale_dtype must be f16 or f32, got {packing.scale_dtype}",
        )
        require(packing.mode == "affine", f"the packing mode must be affine, got {packing.mode}")


def kernel_of(op: PlanOperation) -> KernelSpec:
    """The op's window, with the values that stand for the attributes it lacks."""
    return KernelSpec(
        *(
            op.attrs.get(name, usual)
            for name, usual in (("kernel_size", 1), ("stride", 1), ("padding", 0), ("dilation", 1))
        )
    )


def form_of(op: PlanOperation, convention: str) -> Form | None:
    """How one of the plain convolutions meets the grid; None for any other op."""
    match op.definition.name.removeprefix("target_"):
        case "conv3d":
            return Form("forward", kernel_of(op), convention)
        case "subm_conv3d":
            return Form("submanifold", kernel_of(op))
        case "conv_transpose3d" | "generative_conv_transpose3d":
            return Form("transposed", kernel_of(op))
    return None


def check_operation(op: PlanOperation) -> None:
    _check_values(op)
    name, attrs, spec = op.definition.name, op.attrs, kernel_of(op)
    if name == "weight":
        _check_weight(op)
    if "subm" in name:
        spec.require_submanifold()
    if name == "trilinear_upsample3d":
        KernelSpec([2 * step - 1 for step in spec.stride])
    for attribute, valid, expected in (
        ("eps", lambda eps: 0 < eps < math.inf, "positive"),
        ("voxel_size", lambda sizes: all(0 < size < math.inf for size in sizes), "positive"),
        ("origin", lambda origin: all(map(math.isfinite, origin)), "finite"),
        ("accumulation", lambda word: word == "canonical_f32", '"canonical_f32"'),
        ("batch_size", lambda size: -1 <= size <= 2**24, "from -1 to 2^24"),
        ("alpha", lambda alpha: alpha >= 0, "0 or more"),
        ("beta", lambda beta: 0 < beta < math.inf, "positive"),
        ("axis", lambda axis: axis in (-1, 1), "-1 or 1"),
        (
            "kind",
            lambda kind: name != "elementwise" or kind in ("exp", "round"),
            '"exp" or "round"',
        ),
    ):
        if attribute in attrs:
            require(
                valid(attrs[attribute]), f"{attribute} must be {expected}, got {attrs[attribute]!r}"
            )


def check_roles(args: Sequence[PlanArgument], outputs: Sequence[PlanArgument]) -> None:
    for values, roles in (
        (args, ("tensor", *SPARSE_ROLES)),
        (outputs, ("tensor", "sparse_tensor")),
    ):
        for value in values:
            require(
                value.role in roles,
                f"the role of {value.abi_name!r} must be one of {', '.join(roles)}, got "
                f"{value.role!r}",
            )
            require(value.type.kind != "weight", f"{value.abi_name!r} cannot be a weight")


def is_sparse_input(args: Sequence[PlanArgument]) -> bool:
    """Whether one ``SparseTensor`` can stand for these arguments. Roles are not held to types."""
    return tuple(arg.role for arg in args) == SPARSE_ROLES and all(
        arg.type.kind == "tensor" and arg.type.admits(shape) and arg.type.dtype in dtypes
        for arg, (shape, dtypes) in zip(args, (_COORDS, _FEATURES, _COUNT))
    )
