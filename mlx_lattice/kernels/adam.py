"""One step of AdamW as one kernel."""

from typing import Any

import mlx.core as mx

from .autodiff import define, jvp_of, vjp_of
from .backends import portable
from .dispatch import backend
from .operands import AdamLaw


def adam_step(arrays: list[mx.array], law: AdamLaw) -> Any:
    """``portable.adam_step`` of float32 vectors: values, gradient, both means, and the rates."""

    def composed(*operands: Any) -> Any:
        return portable.adam_step(*operands, law=law)  # type: ignore[misc]

    return define(
        lambda *operands: backend().adam_step(*operands, law),  # type: ignore[call-arg]
        arrays,
        again=lambda *operands: adam_step(list(operands), law),
        vjp=vjp_of(composed),
        jvp=jvp_of(composed),
    )
