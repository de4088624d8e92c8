"""What modules, dicts and lists hold, for the transforms that must follow it and put it back."""

import operator
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import mlx.core as mx
from mlx.nn import Module

from ..kernels import alias

type Container = dict[Any, Any] | list[Any] | set[Any]


def random_key() -> mx.array:
    """This thread's key. Assigning to it with ``[:]`` sets the random state."""
    key: mx.array = mx.random.state[0]  # type: ignore[index]
    return key


@contextmanager
def keeping_random_state() -> Iterator[None]:
    """Whatever is drawn inside the block is drawn again after it."""
    before = alias(random_key())
    try:
        yield
    finally:
        random_key()[:] = before


def _values(container: Any) -> Iterable[Any]:
    return dict.values(container) if isinstance(container, dict) else container


def _entries(container: Container) -> Iterable[Any]:
    """Its keys and values. A set's own order changes when it is refilled, and by the process."""
    if isinstance(container, dict):
        return (*dict.keys(container), *dict.values(container))
    return sorted(container, key=id) if isinstance(container, set) else container


def _containers(roots: Iterable[Any]) -> list[Container]:
    found: dict[int, Container] = {}
    waiting = list(roots)
    while waiting:
        value = waiting.pop()
        if isinstance(value, tuple):
            waiting += value
        elif isinstance(value, dict | list | set) and id(value) not in found:
            found[id(value)] = value
            waiting += _values(value)
            if isinstance(value, Module):
                waiting.append(vars(value))
    return list(found.values())


def _copied(container: Container) -> Container:
    return dict(container) if isinstance(container, dict) else container.copy()


def _refill(container: Any, contents: Any) -> None:
    if isinstance(container, list):
        container[:] = contents
    elif isinstance(container, dict):
        for key in container.keys() - contents.keys():
            dict.__delitem__(container, key)
        dict.update(container, contents)
    else:
        container.intersection_update(contents)
        container.update(contents)


class State:
    """The arrays and the settings under some roots, a module's plain attributes included.

    An array may be replaced by another. Any other change since this was made alters the *settings*.
    """

    def __init__(self, roots: Iterable[Any]) -> None:
        self._containers = _containers(roots)
        self._contents = list(map(_copied, self._containers))
        self._places: list[tuple[Any, Any]] = [
            (container, key)
            for container in self._containers
            for key, value in (
                container.items() if isinstance(container, dict) else enumerate(container)
            )
            if isinstance(value, mx.array)
        ]
        self.settings = self._settings_now()

    def _settings_now(self) -> list[Any]:
        return [
            mx.array if type(value) is mx.array else value
            for container in self._containers
            for value in _entries(container)
        ]

    def has_same_settings(self) -> bool:
        now = self._settings_now()
        return len(now) == len(self.settings) and all(map(operator.is_, now, self.settings))

    def holds(self, module: Module) -> bool:
        return any(container is module for container in self._containers)

    def arrays(self) -> list[mx.array]:
        """The arrays that stand in their places now."""
        return [container[key] for container, key in self._places]

    def put(self, arrays: Sequence[mx.array], numbers: Iterable[int] | None = None) -> None:
        """Put one array in each place, or in each of the places with these numbers."""
        places = self._places if numbers is None else [self._places[i] for i in numbers]
        for (container, key), array in zip(places, arrays, strict=True):
            container[key] = array

    def forget_arrays(self) -> None:
        """Let go of the arrays that were there at first, so that they can be freed."""
        self._contents = []

    @contextmanager
    def holding(self, arrays: Sequence[mx.array]) -> Iterator[None]:
        """The first settings with these arrays, for a while. Every change is then undone."""
        present = list(map(_copied, self._containers))
        try:
            for container, contents in zip(self._containers, self._contents):
                _refill(container, contents)
            self.put(arrays)
            yield
        finally:
            for container, contents in zip(self._containers, present):
                _refill(container, contents)
