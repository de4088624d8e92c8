"""The import names of the stand-ins, and the finder that serves them."""

import sys
from collections.abc import Collection
from functools import partial
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import Any, NoReturn

_SPCONV = [f"spconv.{own}" for own in ("tensor", "modules", "conv", "pool")]
_MINKOWSKI = [f"minkowski.{own}" for own in ("tensor", "windows", "layers")]

# Each import name holds the public names that these modules of ours define.
_MODULES = {
    "spconv": ["spconv.constants"],
    "spconv.constants": ["spconv.constants"],
    "spconv.core": ["spconv.constants"],
    "spconv.utils": ["spconv.voxels"],
    "spconv.pytorch": [*_SPCONV, "spconv.constants"],
    "spconv.pytorch.conv": [*_SPCONV, "spconv.constants"],
    "spconv.pytorch.core": ["spconv.tensor"],
    "spconv.pytorch.functional": ["spconv.tensor"],
    "spconv.pytorch.identity": ["spconv.modules"],
    "spconv.pytorch.modules": ["spconv.modules"],
    "spconv.pytorch.ops": ["spconv.constants"],
    "spconv.pytorch.pool": ["spconv.pool"],
    "spconv.pytorch.tables": ["spconv.modules"],
    "spconv.pytorch.utils": ["spconv.voxels"],
    "cumm.tensorview": ["spconv.cumm"],
    "cumm.tensorview.gemm": ["spconv.cumm"],
    "cumm.core_cc.tensorview_bind": ["spconv.cumm"],
    "flash_attn": ["flash_attn"],
    "flash_attn.flash_attn_interface": ["flash_attn"],
    "torch_scatter": ["scatter"],
    "torch_scatter.composite": ["scatter"],
    "torch_cluster": ["cluster"],
    "torch_geometric.utils": ["geometric"],
    "torch_geometric.nn": ["cluster"],
    "torch_geometric.nn.pool": ["cluster"],
    "flex_gemm.ops.spconv": ["flex_gemm"],
    "flex_gemm.ops.grid_sample": ["flex_gemm"],
    "pointops": ["pointops"],
    "MinkowskiEngine": _MINKOWSKI,
    "MinkowskiEngine.MinkowskiFunctional": ["minkowski.functional"],
    "MinkowskiEngine.MinkowskiOps": ["minkowski.layers"],
    "MinkowskiEngine.MinkowskiPooling": ["minkowski.windows"],
    "MinkowskiEngine.MinkowskiSparseTensor": ["minkowski.tensor"],
    "MinkowskiEngine.modules.resnet_block": ["minkowski.blocks"],
    "MinkowskiEngine.utils": ["minkowski.utils"],
    "torchsparse": ["torchsparse.tensor"],
    "torchsparse.tensor": ["torchsparse.tensor"],
    "torchsparse.nn": ["torchsparse.layers"],
    "torchsparse.nn.functional": ["torchsparse.config"],
    "torchsparse.nn.functional.conv_config": ["torchsparse.config"],
    "torchsparse.utils.collate": ["torchsparse.utils"],
    "torchsparse.utils.quantize": ["torchsparse.utils"],
}
_VERSIONS = {
    "spconv": "2.3.8",
    "flash_attn": "2.7.4",
    "torch_scatter": "2.1.2",
    "MinkowskiEngine": "0.5.4",
    "torchsparse": "2.1.0",
}
_NAMES = {name.rsplit(".", cut)[0] for name in _MODULES for cut in range(name.count(".") + 1)}

PACKAGES = tuple(sorted(name for name in _NAMES if "." not in name))


def _missing(module: str, name: str) -> NoReturn:
    raise AttributeError(f"mlx-lattice stands in for {module}, and lacks {module}.{name}")


def _defined_in(module: ModuleType) -> dict[str, Any]:
    listed = vars(module).get("__all__", ())
    return {
        name: value
        for name, value in vars(module).items()
        if name in listed
        or (name[0] != "_" and getattr(value, "__module__", "") == module.__name__)
    }


class _Finder:
    def __init__(self) -> None:
        self.served: set[str] = set()

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name in _NAMES and name.partition(".")[0] in self.served:
            loader: Any = self
            return ModuleSpec(name, loader, origin="mlx-lattice", is_package=True)
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        name, members = module.__name__, vars(module)
        members["__getattr__"] = partial(_missing, name)
        members["__file__"] = __file__  # which a failed import of one name then shows
        if name in _VERSIONS:
            members["__version__"] = _VERSIONS[name]
        for source in _MODULES.get(name, ()):
            members.update(_defined_in(import_module(f"{__package__}.{source}")))
        for child in _NAMES:
            if child.rpartition(".")[0] == name:
                import_module(child)


_finder = _Finder()


def register(replaced: Collection[str]) -> tuple[str, ...]:
    """Serves the packages that are not installed, and the ``replaced`` ones."""
    if unknown := set(replaced) - set(PACKAGES):
        raise ValueError(f"replace takes some of {', '.join(PACKAGES)}; got {unknown.pop()!r}")
    wanted = {*replaced, *(["cumm"] if "spconv" in replaced else [])} - _finder.served
    if loaded := wanted & sys.modules.keys():
        raise ValueError(f"{loaded.pop()} is imported already; call install before that")
    absent = [name for name in PACKAGES if name not in sys.modules and find_spec(name) is None]
    _finder.served.update(wanted, absent)
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)
    return tuple(sorted(_finder.served))
