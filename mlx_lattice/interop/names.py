"""From the keys of another library's state dict to the parameter names of a model."""

import re
from collections.abc import Callable, Iterable, Mapping

from mlx import nn

type Rename = Mapping[str, str] | Callable[[str], str] | None

# What the libraries put around a layer, or around a whole model.
_WRAPPERS = ("bn", "linear", "module", "conv", "norm", "0")
_PREFIXES = ("module", "_orig_mod")
_PER_DATA_SET = re.compile(r"(.+)\.norm\.(\d+)\.(\w+)")


def _renamed(key: str, rename: Rename) -> str:
    if callable(rename):
        return rename(key)
    matches = [old for old in rename or () if key == old or key.startswith(f"{old}.")]
    if not (rename and matches):
        return key
    longest = max(matches, key=len)
    return (rename[longest] + key.removeprefix(longest)).removeprefix(".")


class Names:
    """Follows the model's own tree: a ``Sequential`` adds ``layers``, and wrappers are gone."""

    def __init__(self, model: nn.Module, source: str, rename: Rename) -> None:
        self.modules, self._rename = dict(model.named_modules()), rename
        self._pointcept = source == "pointcept"
        self._paths = {
            tuple(steps[:end])
            for steps in (name.split(".") for name in self.modules)
            for end in range(len(steps) + 1)
        }

    def _is_layer(self, path: list[str]) -> bool:
        """Whether the path leads to a module that has none inside it."""
        module = self.modules.get(".".join(path))
        return module is not None and len(module.modules()) == 1

    def _path(self, steps: list[str]) -> str:
        path: list[str] = []
        prefixes = (*_PREFIXES, *(("backbone",) if self._pointcept else ()))
        for i, step in enumerate(steps):
            if (*path, step) in self._paths:
                path.append(step)
            elif (*path, "layers", step) in self._paths:
                path += ["layers", step]
            elif path or step not in prefixes:
                inside = (
                    step in _WRAPPERS and self._is_layer(path) and (path or i == len(steps) - 1)
                )
                sequence = self._pointcept and step == "0" and tuple(path) in self._paths
                last = step in ("bn", "linear") and i == len(steps) - 1
                path += [] if inside or sequence or last else [step]
        return ".".join(path)

    def ours(self, key: str) -> str:
        renamed = _renamed(key, self._rename)
        if renamed == key and key.startswith("module.") and not callable(self._rename):
            renamed = "module." + _renamed(key.removeprefix("module."), self._rename)
        *steps, leaf = renamed.split(".")
        return f"{self._path(steps)}.{'weight' if leaf == 'kernel' else leaf}".removeprefix(".")

    def for_condition(self, keys: Iterable[str], condition: str | int | None) -> dict[str, str]:
        """Each key that is kept, and what it stands for, where norms are kept for each data set."""
        matches = {key: _PER_DATA_SET.fullmatch(key) if self._pointcept else None for key in keys}
        several = {
            key: match
            for key, match in matches.items()
            if match and self._is_layer(self.ours(f"{match[1]}.weight").split(".")[:-1])
        }
        numbers = sorted({int(match[2]) for match in several.values()})
        known = next(
            (m.pdnorm_conditions for m in self.modules.values() if hasattr(m, "pdnorm_conditions")),
            (),
        )
        chosen = known.index(condition) if condition in known else condition
        chosen = numbers[0] if chosen is None and len(numbers) == 1 else chosen
        if (numbers or condition is not None) and chosen not in numbers:
            raise ValueError(
                f"the state dict has norms for {len(numbers)} data sets, and condition must pick "
                f"one by its number or by its name in pdnorm_conditions {known}; got {condition!r}"
            )
        kept = {key: key for key in matches if key not in several}
        return kept | {key: f"{m[1]}.{m[3]}" for key, m in several.items() if int(m[2]) == chosen}
