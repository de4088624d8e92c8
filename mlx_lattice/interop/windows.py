"""Whether a layer reads the window, and makes the rows, that its weights were trained on."""

from ..core.records import Form
from ..core.types import Axes


def _taps_before(form: Form, source: str) -> Axes | None:
    """How far before its site the source's window starts, or None where an argument said."""
    spec = form.spec
    if source == "minkowski":
        return tuple(k // 2 * d if k % 2 else 0 for k, d in zip(spec.size, spec.dilation))
    if source == "torchsparse":
        return tuple((k - 1) // 2 for k in spec.size)
    if source == "torchsparse2.1" and max(spec.stride) == 1:
        return tuple(k // 2 if spec.volume % 2 else 0 for k in spec.size)
    return None


def _other_rows(form: Form, source: str) -> str | None:
    """Why a forward layer's rows cannot be the source's."""
    spec, window = form.spec, form.spec.window(form.convention)
    if window.tiles:
        return None
    before = _taps_before(form, source)
    if source == "torchsparse" and any(s not in (1, k) for k, s in zip(spec.size, spec.stride)):
        if form.convention == "lattice":
            return (
                "its rows are every site that a tap reaches; pass convention='torch' and "
                f"padding={before}"
            )
    elif before is not None:
        if form.convention == "torch":
            return "its rows are only floor(c / stride); pass convention='lattice' and no padding"
    elif form.convention == "lattice" and not spec.is_centered_submanifold:
        return "its window and rows are those of convention='torch', with its own padding"
    return None


def window_difference(form: Form, source: str) -> str | None:
    """What differs from any layer that ``source`` could have had, or None."""
    spec = form.spec
    if spec.is_pointwise:
        return None
    if source.startswith("torchsparse") and any(
        k > 1 < d for k, d in zip(spec.size, spec.dilation)
    ):
        return "TorchSparse ignores the dilation, except in one mode of version 2.0; leave it out"
    if source == "torchsparse2.1" and form.kind == "generative":
        return (
            "its generative layer reads the input at output + offset, and ours at output - offset"
        )
    if form.kind == "forward" and (difference := _other_rows(form, source)):
        return difference
    before = _taps_before(form, source)
    start = spec.window("torch" if form.upsamples else form.convention).start
    if before is None or start == (wanted := tuple(-taps for taps in before)):
        return None
    padding = tuple(own + have - want for own, have, want in zip(spec.padding, start, wanted))
    advice = f"padding={padding}" if min(padding) >= 0 else f"padding={before}, convention='torch'"
    other = ", or name 'torchsparse2.1' for that version" if source == "torchsparse" else ""
    return f"its taps start at {wanted}, not {start}; pass {advice}{other}"
