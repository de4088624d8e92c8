"""Writes a LAS or LAZ file, a chunk at a time."""

import io
import struct
from typing import Any, BinaryIO

import numpy as np

from ... import __version__
from ...clouds.cloud import PointCloud
from ...clouds.description import notes_for
from ...kernels import warn
from ..chunks import Chunks
from .dimensions import encoded, limits, view_of
from .extra_bytes import DESCRIPTOR, UNDESCRIBED, Description
from .header import LEGACY_COUNT, MINOR_VERSION, RECORD_COUNT
from .plan import Plan, is_on_grid, plan_for
from .records import EXTRA_BYTES, NOTES, WAVEFORMS, as_bytes, kind_of, write_record

_LASZIP = ("laszip encoded", 22204)
_RECORD_BYTES = 65535 // DESCRIPTOR.itemsize * DESCRIPTOR.itemsize


def _packed(chunk: PointCloud, header: Any, plan: Plan, rounded: set[str]) -> Any:
    import laspy

    points = laspy.PackedPointRecord.zeros(len(chunk), header.point_format)
    for axis, values, scale, offset in zip("XYZ", chunk.xyz.T, header.scales, header.offsets):
        points.array[axis] = np.round((values - offset) / scale)
    for place, (name, source) in plan.items():
        dimension, values = header.point_format.dimension_by_name(place), source(chunk)
        floats = dimension.kind.name == "FloatingPoint"
        if (stored := encoded(values, dimension)) is None and floats and values.dtype.kind == "f":
            with np.errstate(over="ignore"):
                narrow = values.astype(dimension.dtype.base)
            if np.array_equal(np.isfinite(narrow), np.isfinite(values)):
                stored = encoded(narrow, dimension)
                rounded.add(name)
        if stored is None:
            held = dimension.dtype.base if floats else f"whole numbers within {limits(dimension)}"
            scaled = " before its scale" if dimension.is_scaled else ""
            raise ValueError(
                f"field {name!r} does not fit LAS point format {header.point_format.id}, which "
                f"holds {held}{scaled}, and it reaches {values.max()}; use another field name"
            )
        view_of(points, dimension)[:] = stored
    return points


def _encoded_header(header: Any, records: list[Any], descriptions: list[Description]) -> bytes:
    """All that comes before the points. Its length does not depend on them."""
    from laspy.vlrs.vlr import VLR

    described, body = b"".join(part.encoded() for part in descriptions), io.BytesIO()
    records = records + [
        VLR(*EXTRA_BYTES, "Extra Bytes Record", described[begin : begin + _RECORD_BYTES])
        for begin in range(0, len(described), _RECORD_BYTES)
    ]
    for record in sorted(records, key=lambda record: kind_of(record) == _LASZIP):
        write_record(body, record, extended=False)
    # laspy writes the header alone, and takes the records for padding.
    padding, number, stream = header.extra_vlr_bytes, header.version, io.BytesIO()
    header.extra_vlr_bytes = body.getvalue() + padding
    header._version = max(number, type(number)(1, 1))  # noqa: SLF001
    header.write_to(stream, encoding_errors="ignore")
    header.extra_vlr_bytes, header._version = padding, number  # noqa: SLF001
    data = bytearray(stream.getvalue())
    data[MINOR_VERSION] = number.minor
    struct.pack_into("<I", data, RECORD_COUNT, len(records))
    if header.point_format.id < 6 and header.point_count < 2**32:
        counts = header.point_count, *header.number_of_points_by_return[:5]
        struct.pack_into("<6I", data, LEGACY_COUNT, *counts)
    return bytes(data)


def _write_extended(file: BinaryIO, header: Any) -> None:
    header.start_of_waveform_data_packet_record = 0
    for record in header.evlrs or ():
        start, packets = file.tell(), kind_of(record) == WAVEFORMS
        if record.user_id == "copc" or kind_of(record) == EXTRA_BYTES:
            continue
        if header.version.minor < (3 if packets else 4):
            warn(f"LAS {header.version} cannot hold the extended record {kind_of(record)}")
        elif write_record(file, record, extended=True):
            header.start_of_first_evlr = header.start_of_first_evlr or start
            header.number_of_evlrs += 1
            if packets:
                header.start_of_waveform_data_packet_record = start
    flags = header.global_encoding
    if flags.waveform_data_packets_internal and not header.start_of_waveform_data_packet_record:
        flags.waveform_data_packets_internal = False
        warn("the header tells of waveform packets inside the file, but there are none to write")
    if flags.waveform_data_packets_external:
        warn("the waveform packets are in a .wdp file; copy it beside the new file, under its name")


def write(file: BinaryIO, chunks: Chunks) -> None:
    import lazrs
    from laspy.vlrs.vlr import VLR

    header, plan, keeps_grid = plan_for(chunks)
    layout, extra = header.point_format, list(header.point_format.extra_dimensions)
    renewed = (EXTRA_BYTES, _LASZIP, NOTES)
    records = [r for r in header.vlrs if r.user_id != "copc" and kind_of(r) not in renewed]
    if notes := notes_for(None, chunks.first.description.model):
        records.append(VLR(*NOTES, "The model that gave the labels", notes.encode()))
        header.generating_software = f"mlx-lattice {__version__}"
    header.vlrs.clear()
    header.system_identifier = as_bytes(header.system_identifier)
    header.generating_software = as_bytes(header.generating_software)
    header.partial_reset()
    header.are_points_compressed = chunks.path.suffix.lower() == ".laz"
    if header.are_points_compressed:
        codec = lazrs.LazVlr.new_for_compression(layout.id, layout.num_extra_bytes)
        records.append(VLR(*_LASZIP, "http://laszip.org", codec.record_data()))
    as_read = getattr(header, "descriptors", {})
    if extra and extra[-1].name == UNDESCRIBED and UNDESCRIBED not in as_read:
        extra.pop()
    descriptions = [Description(dimension, as_read.get(dimension.name)) for dimension in extra]
    file.write(_encoded_header(header, records, descriptions))
    compressor = lazrs.ParLasZipCompressor(file, codec) if header.are_points_compressed else None
    rounded, channels = set[str](), set[int]()
    for chunk in filter(len, chunks):
        if keeps_grid and not is_on_grid(chunk.xyz, header):
            raise ValueError("a later chunk lies off the grid of its LAS header; set header=None")
        points = _packed(chunk, header, plan, rounded)
        if compressor and layout.id >= 9:
            channels |= set(np.unique(points["scanner_channel"]).tolist())
            if len(channels) > 1:  # lazrs 0.8 would garble the packets' descriptions
                raise ValueError(
                    "waveforms of several scanner channels cannot be compressed; use .las"
                )
        header.grow(points)
        for description, dimension in zip(descriptions, extra):
            description.include(points.array[dimension.name])
        (compressor.compress_many if compressor else file.write)(points.array.view(np.uint8))
    if compressor:
        compressor.done()
    for name in sorted(rounded):
        warn(f"field {name!r} is rounded to the float32 that the LAS header gives it")
    file.seek(0, 2)
    _write_extended(file, header)
    if not header.point_count:
        header.mins, header.maxs = np.zeros((2, 3))
    file.seek(0)
    file.write(_encoded_header(header, records, descriptions))
