"""Pairs the files that ``predict`` wrote with the scans that hold their true labels."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from ...io import find_scans
from ...storage.files import is_inside


def _fitting(scan: Path, root: Path, written: Mapping[Path, list[Path]]) -> list[Path]:
    """``predict`` was given ``root`` or a folder above it, so a name ends with the scan's own."""
    below = Path(scan.name) if scan == root else scan.relative_to(root)
    above = root.absolute().parts[1 : -1 if scan == root else None]
    names = (Path(*above[start:], below) for start in range(len(above) + 1))
    groups = [written.get(name if scan.is_dir() else name.with_suffix(""), []) for name in names]
    exact = (group for group in groups if any(path.name == scan.name for path in group))
    found = next(exact, None) or next(filter(None, groups), [])
    # A scan of the same stem in another format has its own labelled file.
    return [p for p in found if p.name == scan.name or not scan.with_name(p.name).exists()] or found


def partners(source: Path, roots: Sequence[Path]) -> list[tuple[Path, Path]]:
    """Each scan in ``roots``, after the file of its name in ``source``."""
    if not source.is_dir():
        scans = find_scans(roots)
        if len(scans) > 1:
            raise ValueError(f"expected one scan with the points of {source}, in their order")
        return [(source, scans[0])]
    apart = [root for root in roots if not is_inside(source, root)]
    written: dict[Path, list[Path]] = {}
    for path in find_scans(source):
        if not any(is_inside(path, root) for root in apart):
            written.setdefault(path.relative_to(source).with_suffix(""), []).append(path)
    pairs = []
    for root in roots:
        holds_source = root not in apart and not is_inside(root, source)
        for scan in find_scans(root):
            if holds_source and is_inside(scan, source):
                continue
            match _fitting(scan, root, written):
                case []:
                    what = "" if written else " is not a run folder, and"
                    raise ValueError(f"{source}{what} has no labels for {scan}")
                case [partner]:
                    pairs.append((partner, scan))
                case [first, second, *_]:
                    raise ValueError(
                        f"both {first} and {second} may hold the labels of {scan}; remove one"
                    )
    return pairs
