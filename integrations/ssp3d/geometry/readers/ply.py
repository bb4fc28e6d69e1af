"""The PLY reader, text or binary, with colors or texture coordinates on vertices or faces."""

import itertools
import re
import struct
from contextlib import suppress
from typing import Literal, NamedTuple

import numpy as np

from ssp3d.geometry.meshes import check_face_count
from ssp3d.geometry.readers.assets import Assets
from ssp3d.geometry.readers.parts import (
    GRAY,
    WHITE,
    FormatError,
    Part,
    as_rgba,
    decode_text,
    triangulate_polygons,
)

_TYPE_ALIASES = {"char": "i1", "uchar": "u1", "short": "i2", "ushort": "u2", "int": "i4"}
_TYPE_ALIASES |= {"uint": "u4", "float": "f4", "double": "f8"}

_COLOR_NAMES = ("red green blue", "diffuse_red diffuse_green diffuse_blue", "r g b")
_UV_NAMES = ("s t", "u v", "texture_u texture_v", "texture_s texture_t")


class Property(NamedTuple):
    name: str
    type: np.dtype
    size_type: np.dtype | None  # of a list's length


class Element(NamedTuple):
    name: str
    rows: int
    properties: list[Property]


class Header(NamedTuple):
    encoding: str
    elements: list[Element]
    comments: list[str]
    length: int  # in bytes


class Column(NamedTuple):
    values: np.ndarray  # the rows' values, concatenated
    sizes: np.ndarray  # the length of each row's list; empty for a scalar property


def read_ply(data: bytes, assets: Assets) -> list[Part]:
    header = _read_header(data)
    rows = {element.name: element.rows for element in header.elements}
    check_face_count(rows.get("face", 0), assets.path)
    if rows.get("tristrips"):
        raise FormatError("holds triangle strips; export it with plain faces")
    if not rows.get("face"):
        return []
    tables = _read_tables(data, header)
    vertex, face = tables["vertex"], tables["face"]
    vertices = np.column_stack([vertex[axis].values for axis in "xyz"]).astype(np.float64)
    corners, sizes = face.get("vertex_index") or face["vertex_indices"]
    corners = corners.astype(np.int64)
    triangles, polygon = triangulate_polygons(vertices, corners, sizes)

    colors, uv = _find_colors(vertex), _find_columns(vertex, _UV_NAMES)
    face_colors = _find_colors(face) if colors is None else None
    if face_colors is None and "texcoord" not in face:
        faces = corners[triangles]
    else:  # per-face colors and texture coordinates need one vertex for each corner
        vertices, faces = vertices[corners], triangles
        colors = None if colors is None else colors[corners]
        colors = colors if face_colors is None else face_colors.repeat(sizes, 0)
        uv = None if uv is None else uv[corners]
        if "texcoord" in face:
            uv = np.zeros((len(corners), 2))
            is_mapped = (face["texcoord"].sizes > 0).repeat(sizes)
            uv[is_mapped] = face["texcoord"].values.reshape(-1, 2)

    untextured = Part(vertices, faces, GRAY if colors is None else colors)
    textures = [
        assets.load_texture(comment[len("TextureFile") :].strip())
        for comment in header.comments
        if comment.lower().startswith("texturefile")
    ]
    if uv is None and textures:
        assets.warnings.append("has a TextureFile but no texture coordinates")
    if uv is None or not textures:
        return [untextured]
    numbers = face["texnumber"].values[polygon] if "texnumber" in face else np.zeros_like(polygon)
    parts = []
    for number in np.unique(numbers).astype(int):
        part = untextured._replace(faces=faces[numbers == number])
        if 0 <= number < len(textures) and textures[number] >= 0:
            part = part._replace(colors=WHITE, uv=uv, texture=textures[number])
        parts.append(part)
    return parts


def _read_header(data: bytes) -> Header:
    end = re.search(rb"[\r\n]end_header[ \t]*(\r\n|\n|\r)", data)
    if not end or b"ply" not in data[:8].lower():
        raise FormatError("truncated or not a PLY file: its header is incomplete")
    encoding, elements, comments = "", [], []
    for line in decode_text(data[: end.start()]).split("\n"):
        match line.split():
            case ["format", format_name, *_]:
                encoding = format_name
            case ["comment", _, *_]:
                comments.append(line.split(maxsplit=1)[1].strip())
            case ["element", name, rows] if int(rows) >= 0:
                elements.append(Element(name, int(rows), []))
            case ["property", "list", size_type, dtype, name]:
                elements[-1].properties.append(
                    Property(name, _parse_dtype(dtype), _parse_dtype(size_type))
                )
            case ["property", dtype, name]:
                elements[-1].properties.append(Property(name, _parse_dtype(dtype), None))
            case ["element" | "property", *_]:
                raise FormatError(f"its header has the invalid line {line!r}")
    return Header(encoding, elements, comments, end.end())


def _read_tables(data: bytes, header: Header) -> dict[str, dict[str, Column]]:
    """Return each element's columns by name. Bytes after the last row are ignored."""
    body, is_text = data[header.length :], header.encoding == "ascii"
    lines = filter(bytes.strip, body.rstrip(b"\0\x1a").splitlines() if is_text else ())
    order: Literal["<", ">"] = ">" if header.encoding == "binary_big_endian" else "<"

    def get_storage_dtype(dtype: np.dtype) -> np.dtype:
        return np.dtype("<f8") if is_text else dtype.newbyteorder(order)

    tables, offset = {}, 0
    for name, rows, declared in header.elements:
        properties = [
            Property(
                p.name,
                get_storage_dtype(p.type),
                None if p.size_type is None else get_storage_dtype(p.size_type),
            )
            for p in declared
        ]
        try:
            if is_text:
                columns = _read_lines(list(itertools.islice(lines, rows)), rows, properties)
            else:
                columns, offset = _read_rows(body, offset, rows, properties, order)
        except struct.error as error:
            raise FormatError(f"truncated: has fewer than its {rows:,} rows of {name}") from error
        tables[name] = {
            p.name: column._replace(values=_cast_to_declared_dtype(column.values, p.type))
            for p, column in zip(declared, columns, strict=True)
        }
    return tables


def _parse_dtype(name: str) -> np.dtype:
    return np.dtype(_TYPE_ALIASES.get(name, name))


def _cast_to_declared_dtype(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Cast integers to `dtype` if they fit; the dtype determines the range of a color."""
    if dtype.kind == "f":
        return values.astype(np.float64)
    limits = np.iinfo(dtype)
    fits = limits.min <= values.min(initial=0) and values.max(initial=0) <= limits.max
    return values.astype(dtype if fits else np.int64)


def _read_lines(lines: list[bytes], rows: int, properties: list[Property]) -> list[Column]:
    """Convert text rows to float64 bytes, and parse those as binary rows."""

    def parse_doubles(text: bytes) -> bytes:
        return np.fromstring(text, sep=" ").astype("<f8").tobytes()

    def parse_declared_columns(line: bytes) -> bytes:
        numbers = parse_doubles(line)
        return numbers[: _read_each_row(numbers, 0, 1, properties, "<")[1]]

    with suppress(struct.error):
        body = parse_doubles(b" ".join(lines))
        columns, end = _read_rows(body, 0, rows, properties, "<")
        if end == len(body):
            return columns
    # Some lines hold more numbers than the header declares, or too few.
    return _read_rows(b"".join(map(parse_declared_columns, lines)), 0, rows, properties, "<")[0]


def _read_rows(
    body: bytes, offset: int, rows: int, properties: list[Property], order: str
) -> tuple[list[Column], int]:
    """Parse binary rows, vectorized if all have the first row's layout; also return their end."""
    first, end = _read_each_row(body, offset, min(rows, 1), properties, order)
    if rows <= 1 or not properties:
        return first, end
    fields: list[tuple[str, np.dtype, tuple[int]]] = []
    for index, (p, column) in enumerate(zip(properties, first, strict=True)):
        size_field = (p.type, (0,)) if p.size_type is None else (p.size_type, (1,))
        fields += [(f"size{index}", *size_field), (f"values{index}", p.type, (len(column.values),))]
    if (end := offset + rows * (end - offset)) <= len(body):
        table = np.frombuffer(body, fields, rows, offset)
        columns = [
            Column(table[f"values{index}"].ravel(), table[f"size{index}"].ravel().astype(int))
            for index in range(len(properties))
        ]
        if all((a.sizes == len(b.values)).all() for a, b in zip(columns, first, strict=True)):
            return columns, end
    return _read_each_row(body, offset, rows, properties, order)


def _read_each_row(
    body: bytes, offset: int, rows: int, properties: list[Property], order: str
) -> tuple[list[Column], int]:
    columns: list[tuple[list[float], list[int]]] = [([], []) for _ in properties]
    for _ in range(rows):
        for (_, dtype, size_type), (values, sizes) in zip(properties, columns, strict=True):
            size = 1
            if size_type is not None:
                size = int(struct.unpack_from(order + _get_struct_code(size_type), body, offset)[0])
                offset += size_type.itemsize
                sizes.append(size)
            values += struct.unpack_from(f"{order}{size}{_get_struct_code(dtype)}", body, offset)
            offset += size * dtype.itemsize
    return [Column(np.array(values), np.array(sizes, int)) for values, sizes in columns], offset


def _get_struct_code(dtype: np.dtype) -> str:
    """Return the `struct` format character. Its `l` has 4 bytes; NumPy's is platform-dependent."""
    return {"l": "q", "L": "Q"}.get(dtype.char, dtype.char) if dtype.itemsize == 8 else dtype.char


def _find_columns(table: dict[str, Column], name_variants: tuple[str, ...]) -> np.ndarray | None:
    for names in map(str.split, name_variants):
        if all(name in table for name in names):
            return np.column_stack([table[name].values for name in names])
    return None


def _find_colors(table: dict[str, Column]) -> np.ndarray | None:
    channels = _find_columns(table, (*(f"{names} alpha" for names in _COLOR_NAMES), *_COLOR_NAMES))
    if channels is None:
        return None
    if channels.dtype.kind == "f":
        return as_rgba(channels)
    return as_rgba(channels, 65535 if channels.max() > 255 else 255)
