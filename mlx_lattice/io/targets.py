"""Where the scans of a folder are written."""

from pathlib import Path

from ..storage.files import identity, is_inside
from ..storage.records import write_json
from .folders import PREDICTED
from .formats import check_writable, find_scans, format_of


def targets_in(source: Path, out: Path, suffix: str | None) -> dict[Path, Path]:
    """``out`` for one scan. For those of a folder, the files of the same names in ``out``."""
    scans, suffix = find_scans(source), suffix and f".{suffix.lstrip('.').lower()}"
    if scans == [source]:
        if suffix and suffix != out.suffix.lower():
            raise ValueError(f"the format of one file follows its name, and {out} is no {suffix}")
        check_writable(out)
        return {source: out}
    if out.is_file() or identity(out) == identity(source):
        raise ValueError(f"for the folder {source}, the output must be another folder")
    inner = is_inside(out, source)
    if inner and (taken := [scan for scan in scans if is_inside(scan, out)]):
        raise ValueError(
            f"the output {out} holds {taken[0]}, which is one of the scans; choose another folder"
        )
    targets, by_name = dict[Path, Path](), dict[str, Path]()
    originals = set(map(identity, scans))
    for scan in scans:
        target = out / scan.relative_to(source)
        if scan.is_dir():
            target = target.with_name(target.name + (suffix or ".ply"))
        target = target.with_suffix(
            suffix or (target.suffix if format_of(target).write else ".ply")
        )
        if target.stem.lower().endswith(".copc"):
            target = target.with_stem(target.stem[: -len(".copc")])
        check_writable(target)
        if identity(target) in originals or (not inner and is_inside(target, source)):
            raise ValueError(
                f"{scan} would be written to {target}, among the scans; choose another folder"
            )
        other = by_name.setdefault(str(target).casefold(), scan)  # the disk may ignore case
        targets[scan] = target
        if other != scan:
            raise ValueError(f"{other} and {scan} would be written to the same name, {target}")
    if inner:
        out.mkdir(parents=True, exist_ok=True)
        write_json(out / PREDICTED, {})
    return targets
