"""The JSON of a glTF 2.0 or GLB file, and its buffers and accessors."""

import base64
import json
import struct
from typing import Any
from urllib.parse import unquote

import numpy as np

from ssp3d.geometry.meshes import MAX_FACES
from ssp3d.geometry.readers.assets import Assets
from ssp3d.geometry.readers.parts import FormatError, decode_text

Json = dict[str, Any]

MAX_ACCESSOR_ROWS = 3 * MAX_FACES
MAX_ZERO_FILLED_ROWS = 4_000_000  # an accessor without a buffer view takes no bytes in the file

_COMPONENT_DTYPES = {5120: "i1", 5121: "u1", 5122: "<i2", 5123: "<u2", 5125: "<u4", 5126: "<f4"}
_COMPONENT_COUNTS = {"SCALAR": 1, "VEC2": 2, "VEC3": 3, "VEC4": 4, "MAT4": 16}
# Name prefixes of the extensions that are supported, or that cannot affect the geometry.
_ACCEPTED_EXTENSIONS = (
    "EXT_lights_",
    "EXT_materials_",
    "EXT_mesh_gpu_instancing",
    "EXT_texture_",
    "KHR_animation_pointer",
    "KHR_lights_",
    "KHR_materials_",
    "KHR_mesh_quantization",
    "KHR_node_visibility",
    "KHR_texture_",
    "KHR_xmp",
    "MSFT_texture_",
)


def get_extension(owner: Json, name: str) -> Json:
    return owner.get("extensions", {}).get(name, {})


def check_limit(count: int, limit: int, description: str) -> None:
    if count > limit:
        raise FormatError(
            f"has {count:,} {description}, above the limit of {limit:,}; simplify it first"
        )


class Document:
    """A parsed glTF file, whose buffers are loaded on first use."""

    def __init__(self, data: bytes, assets: Assets) -> None:
        self.assets = assets
        text, binary_chunk = _split_glb_chunks(data) if data.startswith(b"glTF") else (data, b"")
        self.json: Json = json.loads(decode_text(text))
        self._buffers: dict[str | None, bytes] = {None: binary_chunk}  # by URI, which may repeat
        for name in self.json.get("extensionsRequired", ()):
            if not name.startswith(_ACCEPTED_EXTENSIONS):
                feature = "compression" if name.endswith("compression") else "that extension"
                raise FormatError(f"uses {name}; export it without {feature}")
        if not (version := str(self.json["asset"].get("version", 2))).startswith("2"):
            raise FormatError(f"is glTF {version}; export it as glTF 2.0")

    def read_uri(self, uri: str) -> bytes:
        if uri.startswith("data:"):
            return base64.b64decode(uri.partition(",")[2])
        # Some exporters do not percent-encode, and a file name may contain a literal percent sign.
        return self.assets.read_file(uri if self.assets.find_file(uri) else unquote(uri))

    def read_buffer_view(self, index: int) -> memoryview:
        view = self.json["bufferViews"][index]
        uri = self.json["buffers"][view["buffer"]].get("uri")
        if uri not in self._buffers:
            self._buffers[uri] = self.read_uri(uri) if uri else self._buffers[None]
        start, length = view.get("byteOffset", 0), view["byteLength"]
        if start + length > len(self._buffers[uri]):
            raise FormatError(f"truncated: buffer {view['buffer']} is shorter than its contents")
        return memoryview(self._buffers[uri])[start : start + length]

    def get_row_count(self, index: int) -> int:
        """Return an accessor's declared number of rows, without reading it."""
        count = self.json["accessors"][index]["count"]
        if not isinstance(count, int) or count < 0:
            raise FormatError(f"corrupt: accessor {index} has a count of {count!r}")
        return count

    def read_accessor(self, index: int) -> np.ndarray:
        """Return `(count, components)` float64, which represents every component type exactly."""
        accessor = self.json["accessors"][index]
        dtype = np.dtype(_COMPONENT_DTYPES[accessor["componentType"]])
        count, width = self.get_row_count(index), _COMPONENT_COUNTS[accessor["type"]]
        has_view = "bufferView" in accessor
        limit = MAX_ACCESSOR_ROWS if has_view else MAX_ZERO_FILLED_ROWS
        check_limit(count, limit, f"rows in accessor {index}")
        values = (
            self._read_rows(accessor, dtype, count, width) if has_view else np.zeros((count, width))
        )
        if sparse := accessor.get("sparse"):
            index_dtype = np.dtype(_COMPONENT_DTYPES[sparse["indices"]["componentType"]])
            rows = self._read_rows(sparse["indices"], index_dtype, sparse["count"], 1)[:, 0].astype(
                int
            )
            values[rows] = self._read_rows(sparse["values"], dtype, sparse["count"], width)
        if accessor.get("normalized") and dtype.kind != "f":
            return (values / np.iinfo(dtype).max).clip(min=-1)
        return values

    def _read_rows(self, source: Json, dtype: np.dtype, count: int, width: int) -> np.ndarray:
        stride = self.json["bufferViews"][source["bufferView"]].get("byteStride")
        strides = (stride or width * dtype.itemsize, dtype.itemsize)
        buffer, offset = self.read_buffer_view(source["bufferView"]), source.get("byteOffset", 0)
        return np.ndarray((count, width), dtype, buffer, offset, strides).astype(np.float64)


def _split_glb_chunks(data: bytes) -> tuple[bytes, bytes]:
    """Return a GLB file's JSON chunk and binary chunk."""
    version, length = struct.unpack_from("<II", data, 4)
    if version != 2:
        raise FormatError(f"is glTF {version}; export it as glTF 2.0")
    if length > len(data):
        raise FormatError(f"truncated: holds {len(data):,} of its {length:,} bytes")
    chunks: dict[bytes, bytes] = {}
    offset = 12
    while offset + 8 <= length:
        size, name = struct.unpack_from("<I4s", data, offset)
        chunks.setdefault(name, data[offset + 8 : offset + 8 + size])
        offset += 8 + size
    return chunks[b"JSON"], chunks.get(b"BIN\0", b"")
