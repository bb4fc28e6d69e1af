"""The STL reader, binary and text."""

import re

import numpy as np

from ssp3d.geometry.meshes import check_face_count
from ssp3d.geometry.readers.assets import Assets
from ssp3d.geometry.readers.parts import FormatError, Part, decode_text, parse_number_rows

_HEADER_BYTES = 84
_FACE_DTYPE = np.dtype([("normal", "<f4", 3), ("corners", "<f4", (3, 3)), ("spare", "<u2")])


def read_stl(data: bytes, assets: Assets) -> list[Part]:
    # Binary files may also start with "solid", but text has no zero bytes.
    is_binary = b"\0" in data[80 : _HEADER_BYTES + _FACE_DTYPE.itemsize]
    vertices = (
        _read_binary_vertices(data, assets)
        if is_binary
        else _read_text_vertices(decode_text(data).lower())
    )
    return [Part(vertices, np.arange(len(vertices)).reshape(-1, 3))]


def _read_binary_vertices(data: bytes, assets: Assets) -> np.ndarray:
    declared_count = int.from_bytes(data[80:_HEADER_BYTES], "little")
    stored_count, extra_bytes = divmod(len(data) - _HEADER_BYTES, _FACE_DTYPE.itemsize)
    if stored_count < declared_count:
        raise FormatError(
            f"truncated: holds {max(stored_count, 0):,} of its {declared_count:,} faces"
        )
    check_face_count(declared_count, assets.path)
    # Trailing padding and text are ignored; further faces or a concatenated file are an error.
    tail = data[_HEADER_BYTES + declared_count * _FACE_DTYPE.itemsize :]
    if (
        stored_count > declared_count
        and extra_bytes in (0, _HEADER_BYTES % _FACE_DTYPE.itemsize)
        and b"\0" in tail.strip(b"\0")
    ):
        raise FormatError(f"holds more faces than the {declared_count:,} in its header")
    return np.frombuffer(data, _FACE_DTYPE, declared_count, _HEADER_BYTES)["corners"].reshape(-1, 3)


def _read_text_vertices(text: str) -> np.ndarray:
    lines = re.findall(r"\n[ \t]*vertex[ \t]([^\n]*)", text)
    if lines and (len(lines) % 3 or not re.search(r"end ?solid", text[text.rfind("endloop") :])):
        raise FormatError("truncated: ends before its `endsolid`, or a face lacks a corner")
    return parse_number_rows(lines, 3)[:, :3]
