"""Runs a model without changing it, for export, ``summary`` and prediction."""

import copy
import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import mlx.core as mx
from mlx import nn

_patching = threading.RLock()


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Evaluation mode for a while; each layer then gets its own mode back."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        yield
    finally:
        for module, training in modes:  # parents come first
            module.train(training)


def in_evaluation_mode(model: Any) -> Any:
    """The model, or new layers around the same arrays: another thread may be training it."""
    if not (isinstance(model, nn.Module) and any(module.training for module in model.modules())):
        return model
    held = (value for layer in model.modules() for value in vars(layer).values())
    groups = {id(value): value for value in held if isinstance(value, mx.distributed.Group)}
    return copy.deepcopy(model, groups).eval()


class LayerNames:
    """Tells which layer of a model is running in this thread, while it is being ``followed``."""

    def __init__(self, model: nn.Module) -> None:
        self._modules = model.named_modules()  # which keeps their identities safe as keys
        self._names = {
            id(m): f"{path or 'model'} ({type(m).__name__})" for path, m in self._modules
        }
        self.root = self._names[id(model)]
        self._running = [self.root]

    def current(self) -> str:
        return self._running[-1]

    @contextmanager
    def followed(self, returned: Callable[[str, Any], None] | None = None) -> Iterator[None]:
        """``returned`` is given each layer's name and result.

        MLX has no hooks, and Python looks ``__call__`` up on the class, so the model's classes are
        wrapped for the time being. Other threads and other instances pass straight through.
        """
        thread = threading.current_thread()

        def wrapped(call: Any) -> Any:
            @functools.wraps(call)
            def entered(layer: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
                name = self._names.get(id(layer)) if threading.current_thread() is thread else None
                if name is None:
                    return call(layer, *args, **kwargs)
                self._running.append(name)
                try:
                    result = call(layer, *args, **kwargs)
                finally:
                    self._running.pop()
                if returned:
                    returned(name, result)
                return result

            return entered

        owners = {
            next((base for base in type(module).__mro__ if "__call__" in vars(base)), None)
            for _, module in self._modules
        }
        with _patching, ExitStack() as undo:
            for owner in filter(None, owners):
                call = vars(owner)["__call__"]
                if not isinstance(call, staticmethod | classmethod):
                    undo.callback(setattr, owner, "__call__", call)
                    owner.__call__ = wrapped(call)  # type: ignore[method-assign]
            yield
