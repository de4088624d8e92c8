"""Whether a layer reads the window that its weights were trained on."""

from ..core.records import Form


def window_advice(form: Form, source: str) -> str | None:
    """What differs from any layer that ``source`` could have had, or None."""
    spec, forward = form.spec, form.kind == "forward"
    if spec.is_pointwise:
        return None
    window = spec.window("torch" if form.upsamples else form.convention)
    same_rows = window.tiles or spec.is_centered_submanifold
    pads = None
    if source == "minkowski":
        pads = tuple(k // 2 * d * (k % 2) for k, d in zip(spec.size, spec.dilation))
        if forward and form.convention == "torch" and not window.tiles:
            return "its sites are only floor(c / stride); leave out convention='torch'"
    elif source.startswith("torchsparse"):
        if any(k > 1 < d for k, d in zip(spec.size, spec.dilation)):
            return (
                "TorchSparse ignores the dilation, except in one mode of version 2.0; leave it out"
            )
        if source == "torchsparse":
            pads = tuple((k - 1) // 2 for k in spec.size)
        elif max(spec.stride) == 1:
            pads = tuple(k // 2 * (spec.volume % 2) for k in spec.size)
    if pads is None:
        if forward and form.convention == "lattice" and not same_rows:
            return (
                "its window and output rows are those of convention='torch', with its own padding"
            )
        return None
    if window.start == tuple(-pad for pad in pads):
        return None
    padding = tuple(p + own + start for p, own, start in zip(pads, spec.padding, window.start))
    advice = (
        f"pass padding={padding}"
        if min(padding) >= 0
        else f"pass padding={pads}, convention='torch'"
    )
    other = ", or name 'torchsparse2.1' for that version" if source == "torchsparse" else ""
    return f"its taps start at {tuple(-pad for pad in pads)}, not {window.start}; {advice}{other}"
