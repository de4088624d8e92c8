"""Turns the ops that a model calls into dialect ops."""

from collections.abc import Callable
from typing import Any

import mlx.core as mx
from lattice_contract import SparseTensorType, SSAValue

from ..core.points import float_triple
from ..core.quantized import QuantizedWeight, weight_by_tap
from ..core.tensor import SparseTensor
from ..core.types import as_array, triple
from ..core.window import KernelSpec
from ..kernels import native
from ..ops.conv import kernel_spec
from .plan import require
from .writer import GraphWriter, dtype_name, tensor_type

type Arguments = dict[str, Any]

_ROWWISE = {
    "linear": "linear",
    "sparse_activation": "activation",
    "layer_norm": "layer_norm",
    "rms_norm": "rms_norm",
}


class UntracedValue(ValueError):
    """A value that no dialect op made."""

    def __init__(self, value_id: int) -> None:
        super().__init__(
            "a raw MLX op, or a layer that the lattice dialect lacks, changes the features; an "
            "artifact can hold only mlx_lattice's own layers and ops"
        )
        self.value_id = value_id


def _sparse_type(x: SparseTensor) -> SparseTensorType:
    return SparseTensorType(dtype_name(x.dtype))


class Tracer:
    """Follows arrays by value. It holds each one, so no identity can change or be used again."""

    def __init__(self, parameters: dict[str, mx.array]) -> None:
        self.writer = GraphWriter()
        self._held: list[Any] = []
        self._keys = {self._id(array): name for name, array in parameters.items()}
        self._dense: dict[int, SSAValue] = {}
        self._sparse: dict[tuple[int, int], SSAValue] = {}  # by coordinate set and features
        self._sets: dict[int, SSAValue] = {}
        self._carriers: dict[int, SSAValue] = {}  # features that are still inside a sparse value
        self._weights: dict[Any, SSAValue] = {}

    def _id(self, array: mx.array) -> int:
        self._held.append(native.alias(array))
        return int(native.value_id(array))

    def define(self, value: SparseTensor | mx.array, made: SSAValue) -> None:
        if isinstance(value, SparseTensor):
            self._sparse[value._sites.id, self._id(value.feats)] = made
            self._sets.setdefault(value._sites.id, made)
            self._carriers[self._id(value.feats)] = made
        else:
            self._dense[self._id(value)] = made

    def _features(self, sparse: SSAValue, like: mx.array) -> SSAValue:
        types = "tensor<?x4xi32>", tensor_type(like), "tensor<1xi32>"
        features: SSAValue = self.writer.emit("sparse.decompose", input=sparse, result_types=types)[
            1
        ]
        return features

    def dense(self, array: Any) -> SSAValue:
        key = self._id(as_array(array, "a tensor"))
        if key not in self._dense:
            if key not in self._carriers:
                raise UntracedValue(key)
            self._dense[key] = self._features(self._carriers[key], array)
        return self._dense[key]

    def _rows_of(self, x: SparseTensor) -> SSAValue:
        require(
            x._sites.id in self._sets,
            "it uses coordinates that do not come from the inputs through dialect ops",
        )
        return self._sets[x._sites.id]

    def _on(self, x: SparseTensor, features: SSAValue) -> SSAValue:
        made: SSAValue = self.writer.emit(
            "sparse.with_features",
            input=self._rows_of(x),
            features=features,
            result_type=_sparse_type(x),
        )
        return made

    def sparse(self, x: SparseTensor) -> SSAValue:
        if (x._sites.id, self._id(x.feats)) not in self._sparse:
            self.define(x, self._on(x, self.dense(x.feats)))
        return self._sparse[x._sites.id, self._id(x.feats)]

    def _weight(
        self,
        given: Any,
        family: str,
        dtype: mx.Dtype = mx.float32,
        arrange: Callable[[mx.array], mx.array] = lambda w: w,
    ) -> SSAValue | None:
        if given is None:
            return None
        packed = isinstance(given, QuantizedWeight)
        value = given if packed else arrange(as_array(given, "a weight"))
        source = self._id(given.weight if packed else as_array(given, "a weight"))
        require(
            source not in self._dense and source not in self._carriers,
            "a weight may not depend on the input",
        )
        key = source, family, dtype, None if packed else value.shape
        if key not in self._weights:
            name = self._keys.get(source, f"constant.{len(self._weights)}")
            self._weights[key] = self.writer.weight(name, value, family, dtype)
        return self._weights[key]

    def _emit(self, name: str, result: SparseTensor | mx.array, /, **arguments: Any) -> None:
        kind = _sparse_type(result) if isinstance(result, SparseTensor) else tensor_type(result)
        self.define(result, self.writer.emit(name, result_type=kind, **arguments))

    def __call__(self, name: str, a: Arguments, result: Any) -> None:
        """Record one op. What the dialect cannot express is a ValueError."""
        if "conv" in name:
            self._convolution(name, a, result)
        elif name in ("pool3d", "pool_transpose3d", "trilinear_upsample3d"):
            spec = KernelSpec(
                a.get("kernel_size", 1), a["stride"], a.get("padding", 0), a.get("dilation", 1)
            )
            target = None if a.get("target") is None else self._rows_of(result)
            self._emit(
                name,
                result,
                input=self.sparse(a["x"]),
                target=target,
                mode=a.get("mode"),
                **_window(spec, a),
            )
        elif name == "global_pool":
            size = -1 if a["batch_size"] is None else a["batch_size"]
            self._emit(name, result, input=self.sparse(a["x"]), mode=a["mode"], batch_size=size)
        elif name in ("sparse_binary", "sparse_cat_aligned"):
            require(
                a.get("op") not in ("div", "and", "or", "shl", "shr"),
                f"the dialect has no sparse {a.get('op')}",
            )
            sides = {side: self.sparse(a[side]) for side in ("lhs", "rhs")}
            self._emit("sparse.binary" if "op" in a else "sparse.cat", result, **{**a, **sides})
        elif name == "reindex_sparse":
            self._emit(
                "sparse.reindex",
                result,
                input=self.sparse(a["input"]),
                target=self._rows_of(result),
                fill=a["fill"],
            )
        elif name in ("voxelize", "devoxelize"):
            self._points(name, a, result)
        elif name == "embedding_lookup":
            self._emit(
                name,
                result,
                input=self.dense(a["indices"]),
                weight=self._weight(a["weight"], "embedding", result.dtype),
            )
        elif name == "batch_norm":
            self._batch_norm(a, result)
        elif name == "dense_binary":
            self._scale_or_shift(a, result)
        else:
            self._rowwise(_ROWWISE.get(name, name.removesuffix("_features")), a, result)

    def _convolution(self, name: str, a: Arguments, result: SparseTensor) -> None:
        x, groups = a["x"], a["groups"]
        spec = kernel_spec(
            a["weight"],
            a["kernel_size"],
            a.get("stride", 1),
            a.get("padding", 0),
            a.get("dilation", 1),
        )
        require(
            groups == 1 or not isinstance(a["weight"], QuantizedWeight),
            "the dialect has no packed grouped convolution",
        )

        def canonical(weight: mx.array) -> mx.array:
            by_tap = weight_by_tap(weight)
            if groups > 1:  # as a dense weight with zeros between the groups
                own = mx.repeat(mx.eye(groups, dtype=mx.bool_), result.channels // groups, axis=0)
                by_tap = mx.where(own[:, None, :, None], by_tap[:, :, None], 0)
            return by_tap.reshape(result.channels, *spec.size, x.channels)

        target = None if a.get("coordinates") is None else self._rows_of(result)
        self._emit(
            name if target is None else f"target_{name.replace('generative_', '')}",
            result,
            input=self.sparse(x),
            target=target,
            weight=self._weight(a["weight"], "conv3d", x.dtype, canonical),
            bias=self._weight(a["bias"], "bias"),
            eps=a.get("eps"),
            **_window(spec, a),
        )

    def _points(self, name: str, a: Arguments, result: Any) -> None:
        count = "active_rows" if name == "voxelize" else "point_active_rows"
        inputs = isinstance(a["batch_indices"], mx.array) and isinstance(a[count], mx.array)
        require(
            inputs, f"the dialect's {name} needs batch_indices and {count} as inputs of the model"
        )
        require(
            a.get("reduction") != "max" and a.get("point_voxel_map") is None,
            f"the dialect's {name} has no max and takes no map",
        )
        arguments: Arguments = {
            role: self.dense(a[role]) for role in ("points", "batch_indices", count)
        }
        arguments |= {role: float_triple(a[role], role) for role in ("voxel_size", "origin")}
        if name == "voxelize":
            arguments |= {
                "features": self.dense(a["feats"]),
                "stride": triple(a["stride"], name="stride"),
            }
        else:
            arguments["voxels"] = self.sparse(a["voxels"])
        self._emit(name, result, **{**a, **arguments})

    def _rowwise_op(self, op: str, source: SSAValue, a: Arguments, like: mx.array) -> SSAValue:
        channels, arguments = like.shape[1], {**a, "axis": -1}
        if op == "linear":
            arguments["weight"] = self._weight(
                a["weight"], "linear", like.dtype, lambda w: weight_by_tap(w)[:, 0]
            )
            arguments["bias"] = self._weight(a["bias"], "bias")
        elif op in ("batch_norm", "layer_norm", "rms_norm"):
            scale, bias = a.get("scale", a.get("weight")), a.get("bias")
            arguments["scale"] = self._weight(
                mx.ones(channels) if scale is None else scale, "channel"
            )
            if op != "rms_norm":
                arguments["bias"] = self._weight(
                    mx.zeros(channels) if bias is None else bias, "bias"
                )
            arguments |= {role: self._weight(a.get(role), "channel") for role in ("mean", "var")}
        else:
            require(
                op in ("activation", "elementwise", "softmax"), f"the lattice dialect has no {op}"
            )
            require(a.get("alpha", 0) >= 0, "the dialect's leaky_relu has no negative slope")
        made: SSAValue = self.writer.emit(
            op, **arguments | {"input": source, "result_type": tensor_type(like)}
        )
        return made

    def _rowwise(self, op: str, a: Arguments, result: Any) -> None:
        source, made = (v.feats if isinstance(v, SparseTensor) else v for v in (a["x"], result))
        self.define(made, self._rowwise_op(op, self.dense(source), a, made))

    def _batch_norm(self, a: Arguments, result: SparseTensor) -> None:
        require(
            a["mean"] is not None and a["var"] is not None,
            "the dialect's batch_norm needs stored statistics",
        )
        x, skip = a["x"], None if a["residual"] is None else self.sparse(a["residual"])
        features = self._rowwise_op("batch_norm", self.dense(x.feats), a, x.feats)
        if skip is not None:
            total = self.writer.emit(
                "sparse.binary",
                lhs=self._on(x, features),
                rhs=skip,
                op="add",
                join="outer",
                lhs_fill=0,
                rhs_fill=0,
                result_type=_sparse_type(result),
            )
            self._sets.setdefault(result._sites.id, total)
            features = self._features(total, result.feats)
        if a["relu"]:
            relu = {
                "kind": "relu",
                "approximate": "none",
                "alpha": 0.01,
                "beta": 1,
                "threshold": 20,
            }
            features = self._rowwise_op("activation", features, relu, result.feats)
        self.define(result.feats, features)

    def _scale_or_shift(self, a: Arguments, result: SparseTensor) -> None:
        """Arithmetic with a constant, as a batch_norm whose variance and eps add up to 1."""
        op, channels = a["op"], result.channels
        require(not (op == "div" and a["reflected"]), "the dialect cannot divide by features")
        require(result.dtype == a["x"].dtype, "the dialect cannot change the type of features")
        given = as_array(a["other"], "the operand")
        require(self._id(given) not in self._dense, "the dialect has no broadcast")
        other = mx.broadcast_to(given.astype(mx.float32).reshape(-1), (channels,))
        zeros = mx.zeros(channels)
        scale = {"mul": other, "div": 1 / other}.get(op, zeros + (-1 if a["reflected"] else 1))
        shift = {"add": other, "sub": other if a["reflected"] else -other}.get(op, zeros)
        self._rowwise(
            "batch_norm",
            {"x": a["x"], "scale": scale, "bias": shift, "mean": zeros, "var": zeros, "eps": 1},
            result,
        )


def _window(spec: KernelSpec, a: Arguments) -> Arguments:
    """The window's attributes, under the lattice convention."""
    padding = list(spec.padding)
    if a.get("convention") == "torch":
        window = spec.window("torch")
        centred = KernelSpec(spec.size, dilation=spec.dilation).window("lattice")
        padding = [p + start for p, start in zip(padding, centred.start)]
        same_rows = window.tiles or a.get("coordinates") is not None
        require(
            same_rows and min(padding) >= 0,
            "the dialect cannot express this window of convention='torch'",
        )
    return {
        "kernel_size": spec.size,
        "stride": spec.stride,
        "padding": padding,
        "dilation": spec.dilation,
    }
