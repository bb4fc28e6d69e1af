"""The OFF reader, with vertex or face colors."""

import re

import numpy as np

from ssp3d.geometry.meshes import check_face_count
from ssp3d.geometry.readers.assets import Assets
from ssp3d.geometry.readers.parts import (
    GRAY,
    FormatError,
    Part,
    as_rgba,
    decode_text,
    parse_number_rows,
    triangulate_polygons,
)

# The keyword is optional, and ModelNet's files have no space after it.
_HEADER = re.compile(r"\s*(?:(ST)?(C)?(N)?OFF)?\s*(\d+)[ \t]+(\d+).*")


def read_off(data: bytes, assets: Assets) -> list[Part]:
    text = re.sub(r"#.*", "", decode_text(data))
    if not (header := _HEADER.match(text)):
        raise FormatError("is not a text OFF file of three dimensions")
    has_uv, has_colors, has_normals = map(bool, header.groups()[:3])
    vertex_count, face_count = int(header[4]), int(header[5])
    check_face_count(face_count, assets.path)
    lines = [line for line in text[header.end() :].split("\n") if line.strip()]
    rows = [line.split() for line in lines[vertex_count : vertex_count + face_count]]
    sizes = [int(row[0]) for row in rows]
    if len(rows) < face_count or any(len(row) <= n for row, n in zip(rows, sizes, strict=True)):
        raise FormatError(f"truncated: has fewer than its {face_count:,} faces")

    table = parse_number_rows(lines[:vertex_count], 3)
    vertices, attributes = table[:, :3], table[:, 3 + 3 * has_normals : table.shape[1] - 2 * has_uv]
    corners = np.array([i for r, n in zip(rows, sizes, strict=True) for i in r[1 : n + 1]], int)
    triangles, polygon = triangulate_polygons(vertices, corners, np.array(sizes, int))
    if has_colors and attributes.shape[1] >= 3:
        return [Part(vertices, corners[triangles], as_rgba(attributes[:, :4]))]

    face_colors = [row[n + 1 : n + 5] for row, n in zip(rows, sizes, strict=True)]
    colors = np.tile(GRAY, (face_count, 1))
    for channels in (3, 4):  # a single number indexes an external color map, and is ignored
        if indices := [index for index, color in enumerate(face_colors) if len(color) == channels]:
            colors[indices] = as_rgba(np.array([face_colors[index] for index in indices], float))
    points = vertices[corners[triangles.ravel()]]
    return [Part(points, np.arange(len(points)).reshape(-1, 3), colors[polygon].repeat(3, 0))]
