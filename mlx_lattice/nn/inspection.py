"""Looking at a model while it runs, for export and ``summary``."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from mlx import nn


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Evaluation mode for a while; each layer then gets its own mode back."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        yield
    finally:
        for module, training in modes:
            module._training = training


class LayerNames:
    """Tells from Python's stack which layer of a model is running."""

    def __init__(self, model: nn.Module) -> None:
        # The model keeps every one of these alive, so their identities are safe keys.
        self._model = model
        self._names = {
            id(m): f"{path or 'model'} ({type(m).__name__})" for path, m in model.named_modules()
        }
        self.root = self._names[id(model)]

    def of(self, frame: FrameType) -> str | None:
        return (
            self._names.get(id(frame.f_locals.get("self")))
            if frame.f_code.co_name == "__call__"
            else None
        )

    def current(self) -> str:
        frame: FrameType | None = sys._getframe()
        while frame and not self.of(frame):
            frame = frame.f_back
        return (frame and self.of(frame)) or self.root
