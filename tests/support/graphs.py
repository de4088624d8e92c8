"""Small graphs, written out."""

from lattice_contract import DIALECT_SCHEMA_DIGEST

S = "!lattice.sparse_tensor<rank = 3, coord = batch_x_y_z, feature = row_channel, dtype = f32>"
F, COORDS, COUNT = "tensor<?x2xf32>", "tensor<?x4xi32>", "tensor<1xi32>"
POINTS, INDICES = "tensor<?x3xf32>", "tensor<?xi32>"
LAYOUTS = {
    "conv3d": "conv3d_o_xyz_i",
    "linear": "linear_o_i",
    "embedding": "embedding_n_c",
    "channel": "channel_c",
    "bias": "bias_c",
}
TYPES = {"x": S, "c": COORDS, "f": F, "n": COUNT, "p": POINTS, "i": INDICES}
TYPES |= {family: f"!lattice.weight<{family}, f32>" for family in LAYOUTS}


def triple(name, *values):
    return f"{name} = array<i64: {', '.join(map(str, values * 3 if len(values) == 1 else values))}>"


def window(k=3, s=1, p=0, d=1):
    return ", ".join(map(triple, ("kernel_size", "stride", "padding", "dilation"), (k, s, p, d)))


ACCUMULATION = 'accumulation = "canonical_f32"'


def op(name, operands, attributes="", result=S, into="y"):
    """Operands are keys of ``TYPES``, or the sparse result of an earlier op."""
    names = operands.split()
    types = ", ".join(TYPES.get(n, S) for n in names)
    braces = f"{{{attributes}}}" if attributes else ""
    return f"%{into} = lattice.{name} {', '.join('%' + n for n in names)} {braces} : ({types}) -> {result}"


def graph(*body, result=S):
    """``body`` must define %y. It may use the sparse input %x, its parts, and a weight per family."""
    weights = [
        f'%{family} = lattice.weight @{family} {{storage_key = "{family}", layout = #lattice.weight_layout<{layout}>, '
        f"packing = #lattice.packing<dense>}} : {TYPES[family]}"
        for family, layout in LAYOUTS.items()
    ]
    make = op(
        "sparse.make",
        "c f n",
        f"{triple('stride', 1)}, coord_order = #lattice.coord<batch_x_y_z>",
        into="x",
    )
    lines = "\n".join([*weights, make, *body])
    return f"""module attributes {{
lattice.ir_version = 2, lattice.schema_digest = "{DIALECT_SCHEMA_DIGEST}",
lattice.input_names = ["x_coords", "x_features", "x_active", "points", "indices"],
lattice.input_roles = ["sparse_coords", "sparse_features", "sparse_active", "tensor", "tensor"],
lattice.output_names = ["y"], lattice.output_roles = ["{"sparse_tensor" if "sparse" in result else "tensor"}"],
lattice.weight_file = "weights.safetensors"
}} {{
func.func @forward(%c: {COORDS}, %f: {F}, %n: {COUNT}, %p: {POINTS}, %i: {INDICES}) -> {result} {{
{lines}
return %y : {result}
}}
}}
"""


def weights(rng, k=3):
    shapes = {
        "conv3d": (2, k, k, k, 2),
        "linear": (2, 2),
        "embedding": (3, 2),
        "channel": (2,),
        "bias": (2,),
    }
    return {name: rng.uniform(0.5, 1, shape).astype("float32") for name, shape in shapes.items()}
