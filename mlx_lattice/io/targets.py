"""Where the scans of a folder are written."""

from pathlib import Path

from ..storage.records import write_json
from .folders import PREDICTED, identity, is_inside
from .formats import check_writable, find_scans, format_of


def targets_in(source: Path, out: Path, suffix: str | None) -> dict[Path, Path]:
    """For each scan of a folder, the file of the same name in ``out``. None may replace a scan."""
    if out.is_file() or identity(out) == identity(source):
        raise ValueError(f"for the folder {source}, the output must be another folder")
    scans, inner = find_scans(source), is_inside(out, source)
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
