"""Under an MLX that the CPU kernels were not built for. `make test-oldest-mlx` uses a real one."""

import mlx.core as mx
import pytest

from mlx_lattice.kernels import Identity, alias, is_traced, same_value, values

from support import python

ANOTHER_MLX = "import mlx.core as mx; mx.__version__ = '0.1'"
UNLOADABLE = "import sys; sys.modules['mlx_lattice._kernels'] = None"


@pytest.mark.native
@pytest.mark.parametrize(
    ("setup", "cause"), [(ANOTHER_MLX, "MLX 0.1 is"), (UNLOADABLE, "not load")]
)
def test_the_first_op_warns_once_and_all_still_works(setup, cause, tmp_path):
    done = python(f"""{setup}
import warnings, mlx.core as mx, mlx_lattice
from mlx_lattice import SparseTensor, artifact, nn
warnings.simplefilter("always")
x, layer = SparseTensor([[0, 0, 0, 0], [0, 1, 0, 0]], [[1.0], [2.0]]), nn.SubmConv3d(1, 1)
layer.weight = mx.ones_like(layer.weight)
print(mlx_lattice.backend_info()["backend"], layer(x).feats.tolist())
print(mx.grad(lambda v: layer(x.with_values(v)).values.sum())(x.values).tolist())
artifact.export_lattice_artifact(layer, x, {str(tmp_path / "bundle")!r})
print(artifact.load_lattice_program({str(tmp_path / "bundle")!r})(x).feats.tolist())
""")
    assert done.stdout == "portable [[3.0], [3.0]]\n[[2.0], [2.0]]\n[[3.0], [3.0]]\n", done.stderr
    assert done.stderr.count("LatticeWarning") == 1
    assert all(part in done.stderr for part in (cause, "slow", "bash scripts/rebuild.sh"))


def test_geometry_loads_without_mlx():
    done = python("""
import importlib.util, sys, numpy as np
from importlib.metadata import files
path = next(f.locate() for f in files("mlx-lattice") if f.name.startswith("_geometry"))
spec = importlib.util.spec_from_file_location("_geometry", path)
spec.loader.exec_module(geometry := importlib.util.module_from_spec(spec))
geometry.set_allocator(np.empty)
print(*geometry.group_by(np.array([1, 0, 1], np.int32), 2), "mlx.core" in sys.modules, path.name)
""")
    assert done.stdout == "[0 1 3] [1 0 2] False _geometry.abi3.so\n", done.stderr


@pytest.fixture(params=["as installed", "by public functions"])
def _either_way(request, monkeypatch):
    if request.param != "as installed":
        monkeypatch.setattr(values, "native", None)


@pytest.mark.usefixtures("_either_way")
@pytest.mark.parametrize("rows", [0, 3])
def test_values_are_told_apart(rows):
    array, equal = mx.ones((rows, 2)) * 2, mx.ones((rows, 2)) * 2
    kept = alias(array)
    assert same_value(array, kept) and not same_value(array, equal)
    assert not same_value(array, array + 1)
    assert len({Identity(array), Identity(kept), Identity(equal)}) == 2
    array += 1
    assert not same_value(array, kept)


@pytest.mark.usefixtures("_either_way")
@pytest.mark.parametrize("transform", [mx.grad, mx.vmap, mx.compile])
def test_a_traced_array_is_known(transform):
    seen, constant = [], mx.ones(2)

    def function(x):
        if transform is mx.grad:
            mx.eval(x)
        seen.extend(map(is_traced, (x, x * constant, constant * 2)))
        return x.sum()

    transform(function)(mx.ones(2))
    assert seen == [True, True, False]
