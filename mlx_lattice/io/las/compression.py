"""LAZ. lazrs trusts the sizes in a file and aborts on wrong ones, so they are checked first."""

import struct
from collections.abc import Iterable
from typing import Any, BinaryIO

from ..problems import check_size

_LARGEST_LAZ_CHUNK = 2**30  # bytes, once decompressed
_LAYERS = {
    **dict.fromkeys(("red", "green", "blue"), "RGB"),
    **dict.fromkeys(("return_point_wave_location", "x_t", "y_t", "z_t"), "WAVEPACKET"),
    **dict.fromkeys(("wavepacket_index", "wavepacket_offset", "wavepacket_size"), "WAVEPACKET"),
    **{name: name.upper() for name in ("classification", "intensity", "nir", "gps_time")},
    **{name: name.upper() for name in ("scan_angle", "user_data", "point_source_id")},
}


def _item_versions(description: bytes) -> slice:
    return slice(38, 34 + 6 * struct.unpack_from("<H", description, 32)[0], 6)


def has_version_4(header: Any) -> bool:
    """It differs from version 3, which lazrs reads, only where the scanner channel changes."""
    descriptions = (bytes(record.record_data) for record in header.vlrs.get("LasZipVlr"))
    return any(4 in own[_item_versions(own)] for own in descriptions)


def _check_layers(file: BinaryIO, header: Any, description: bytes, lengths: list[int]) -> None:
    """A LAS 1.4 chunk lists its layers' sizes after its first point and its count."""
    (count,) = struct.unpack_from("<H", description, 32)
    items = struct.iter_unpack("<3H", description[34 : 34 + 6 * count])
    layers = sum({10: 9, 11: 1, 12: 2, 13: 1, 14: size}.get(kind, 0) for kind, size, _ in items)
    start = header.offset_to_point_data + 8
    for length in lengths:
        if layers and length:
            file.seek(start + header.point_format.size + 4)
            sizes = struct.unpack(f"<{layers}I", file.read(4 * layers))
            check_size(sum(sizes), length, "the layers of a chunk")
        start += length


def _check_chunks(file: BinaryIO, header: Any, description: bytes, size: int) -> None:
    import lazrs

    file.seek(header.offset_to_point_data)
    (table,) = struct.unpack("<q", file.read(8))
    if table == -1:  # written to a pipe: the position comes last
        file.seek(-8, 2)
        (table,) = struct.unpack("<q", file.read(8))
    check_size(table + 8 if table > 0 else size + 1, size, "the compressed points")
    file.seek(table + 4)
    check_size(struct.unpack("<I", file.read(4))[0], size, "the chunks")
    file.seek(header.offset_to_point_data)
    layout = lazrs.LazVlr(description)
    chunks = lazrs.read_chunk_table(file, layout)
    check_size(sum(length for _, length in chunks), size, "the compressed points")
    _check_layers(file, header, description, [length for _, length in chunks])
    held = sum(points for points, _ in chunks)
    if header.point_count > held or layout.item_size() != header.point_format.size:
        raise ValueError(f"its header promises {header.point_count} points that it does not hold")
    if max(points for points, _ in chunks) * layout.item_size() > _LARGEST_LAZ_CHUNK:
        raise ValueError("its LAZ chunks are over the limit of 1 GiB each")


def decompressor(file: BinaryIO, header: Any, size: int, dimensions: Iterable[Any]) -> Any:
    """LAS 1.4 compresses its fields in layers. Only those of these dimensions are decoded."""
    import lazrs

    if not (records := header.vlrs.get("LasZipVlr")):
        raise ValueError("its points are compressed, but it has no LASzip record")
    stored = bytearray(records[0].record_data)
    versions = _item_versions(bytes(stored))
    stored[versions] = stored[versions].replace(b"\4", b"\3")
    description = bytes(stored)
    _check_chunks(file, header, description, size)
    file.seek(header.offset_to_point_data)
    layers = lazrs.SELECTIVE_DECOMPRESS_Z
    for dimension in dimensions:
        name = _LAYERS.get(dimension.name, "FLAGS") if dimension.is_standard else "ALL_EXTRA_BYTES"
        layers |= getattr(lazrs, f"SELECTIVE_DECOMPRESS_{name}")
    return lazrs.ParLasZipDecompressor(file, description, lazrs.DecompressionSelection(layers))
