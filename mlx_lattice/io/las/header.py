"""Reads a file's header and records into laspy's ``LasHeader``."""

import io
import struct
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from ...kernels import warn
from ..problems import check_size
from .extra_bytes import DESCRIPTOR, UNDESCRIBED, parameters_of
from .records import EXTRA_BYTES, WAVEFORMS, kind_of, read_record

# Places in the header.
MINOR_VERSION, RECORD_COUNT, LEGACY_COUNT = 25, 100, 107
_YEAR, _SIZES = 92, 94


def _describe_extra_bytes(header: Any) -> None:
    """Name the extra bytes by all the records that describe some, which end up as one."""
    from laspy.vlrs.known import ExtraBytesVlr

    layout, described, found = header.point_format, b"", 0
    for records in (header.vlrs, header.evlrs or []):
        for record in [record for record in records if kind_of(record) == EXTRA_BYTES]:
            data = getattr(record, "as_read", [record.record_data_bytes()])[-1]
            found += 1
            described += data[: len(data) - len(data) % DESCRIPTOR.itemsize]
        records[:] = [record for record in records if kind_of(record) != EXTRA_BYTES]
    header.descriptors, header.has_later_descriptors = {}, found > 1
    if not (left := layout.num_extra_bytes):
        return
    rest = layout.dimensions.pop()
    for descriptor in np.frombuffer(described, DESCRIPTOR):
        if (parameters := parameters_of(descriptor)) is None:
            if descriptor["type"]:
                break
            continue
        if not left:
            break
        if parameters.type.itemsize > left:
            raise ValueError(f"its points have no room for the extra bytes {parameters.name!r}")
        taken = {"", *layout.dimension_names, *layout.dtype().names}
        while parameters.name in taken:
            parameters.name = f"extra_{parameters.name}"
        layout.add_extra_dimension(parameters)
        header.descriptors[parameters.name] = descriptor.tobytes()
        left -= parameters.type.itemsize
    if left:
        name = UNDESCRIBED + "_" * (UNDESCRIBED in header.descriptors)
        layout.dimensions.append(rest._replace(name=name, num_bits=8 * left, num_elements=left))
    if header.descriptors:
        merged = ExtraBytesVlr()
        header.vlrs.append(merged)
        merged.parse_record_data(b"".join(header.descriptors.values()))


def _read_extended(file: BinaryIO, header: Any, size: int, leave_in: Path | None) -> int:
    """Gives where the points end."""
    from laspy.vlrs.vlrlist import VLRList

    records, end = VLRList(), size
    if header.number_of_evlrs:
        end = file.seek(min(header.start_of_first_evlr, size))
        records += [read_record(file, size, True, leave_in) for _ in range(header.number_of_evlrs)]
    packets = header.start_of_waveform_data_packet_record
    is_listed = WAVEFORMS in map(kind_of, records)
    if header.offset_to_point_data <= packets <= size - 60 and not is_listed:
        file.seek(packets + 2)
        if file.read(9) == WAVEFORMS[0].encode():
            end = min(end, file.seek(packets))
            records.append(read_record(file, size, True, leave_in))
    header.evlrs = records if records or header.version.minor >= 4 else None
    return end


def read_header(file: BinaryIO, size: int, leave_in: Path | None) -> tuple[Any, int]:
    """The header, and where the points end. Large records stay in the file ``leave_in``."""
    import laspy

    head = bytearray(file.read(227))
    if head[:4] != b"LASF" or len(head) < 227:
        raise ValueError("it is truncated, or does not start with a LAS header")
    length, start, count = struct.unpack_from("<HII", head, _SIZES)
    check_size(max(start, length + 54 * count), size, "the header's records")
    head += file.read(max(length - len(head), 0))
    # laspy is shown the header alone.
    struct.pack_into("<II", head, _SIZES + 2, len(head), 0)
    if not 1 < struct.unpack_from("<H", head, _YEAR)[0] < 9000:
        struct.pack_into("<H", head, _YEAR, 0)
    header = laspy.LasHeader.read_from(io.BytesIO(head))
    header.offset_to_point_data = start
    # Some writers count one record too many.
    header.vlrs.extend(
        read_record(file, start, False) for _ in range(count) if file.tell() + 54 <= start
    )
    header.extra_vlr_bytes = file.read(max(start - file.tell(), 0))
    end = _read_extended(file, header, size, leave_in)
    _describe_extra_bytes(header)
    (legacy,) = struct.unpack_from("<I", head, LEGACY_COUNT)
    if legacy and legacy != header.point_count:
        if header.point_count:
            warn(
                f"a LAS header counts both {legacy} and {header.point_count} points; read {legacy}"
            )
        header.point_count = legacy
    if not (np.isfinite([header.scales, header.offsets]).all() and header.scales.all()):
        raise ValueError(f"its header's scales {header.scales} or offsets are damaged")
    return header, end
