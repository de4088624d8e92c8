"""The choice of CUDA's algorithms. Two of its settings change a result."""

from typing import Any


class _Config(dict[str, Any]):
    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]

    def __setattr__(self, name: str, value: Any) -> None:
        self[name] = value


_global: list[Any] = []


def get_default_conv_config(conv_mode: Any = None, training: bool = False) -> Any:
    return _Config(kmap_mode="hashmap_on_the_fly", downsample_mode="spconv")


def get_global_conv_config() -> Any:
    return _global[0] if _global else None


def set_global_conv_config(conv_config: Any) -> None:
    _global[:] = [conv_config]


def clear_global_conv_config() -> None:
    _global.clear()
