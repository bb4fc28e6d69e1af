"""The Wavefront OBJ reader, with its MTL material libraries."""

import os
import re
from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np

from ssp3d.geometry.readers.assets import REPEAT, Assets, Wrap, fold_name
from ssp3d.geometry.readers.parts import (
    GRAY,
    FormatError,
    Part,
    as_rgba,
    decode_text,
    parse_number_rows,
    triangulate_polygons,
)

_OPTION = re.compile(
    r"-(blend[uv]|bm|boost|cc|clamp|imfchan|mm|texres|[ost])((?:\s+(?:on|off|[-+\d.e]+|[rgbmlz]))+)\s+"
)

_COMMENT = re.compile(r"#(?<=[ \n]#)[^\n]*")  # within a word, # is part of a name
_NO_MATERIAL_NAMES = ("(null)", "None")  # Blender's `usemtl` for faces without a material


@dataclass
class Material:
    color: np.ndarray = field(default_factory=lambda: np.array(GRAY))
    image: str = ""
    scale: np.ndarray = field(default_factory=lambda: np.ones(2))  # of texture coordinates
    offset: np.ndarray = field(default_factory=lambda: np.zeros(2))
    wrap: tuple[Wrap, Wrap] = REPEAT
    warnings: list[str] = field(default_factory=list)  # reported only if the material is used


@dataclass
class _FaceGroup:
    """The `f` lines of one material, and the number of `v` and `vt` lines before each."""

    lines: list[str] = field(default_factory=list)
    # Negative indices are relative to these.
    preceding_counts: list[int] = field(default_factory=list)


def read_obj(data: bytes, assets: Assets) -> list[Part]:
    text = _COMMENT.sub("", "\n" + decode_text(data).replace("\t", " ")).replace("\\\n", " ")
    points: list[str] = []
    coordinates: list[str] = []
    libraries: list[str] = []
    groups: dict[str, _FaceGroup] = defaultdict(_FaceGroup)
    group = groups[""]
    for line in text.split("\n"):
        keyword, _, rest = line.strip().partition(" ")
        if keyword == "f":
            group.lines.append(rest)
            group.preceding_counts += len(points), len(coordinates)
        elif keyword == "v":
            points.append(rest)
        elif keyword == "vt":
            coordinates.append(rest + " 0")  # the second coordinate is optional
        elif keyword == "usemtl":
            group = groups[" ".join(rest.split())]
        elif keyword == "mtllib":
            libraries.append(rest.strip())
        elif keyword == "surf":
            raise FormatError("holds free-form surfaces; export it with polygons")

    table = parse_number_rows(points, 3)
    colors = as_rgba(table[:, 3:6]) if table.shape[1] >= 6 else None
    groups = {name: group for name, group in groups.items() if group.lines}
    materials = _resolve_materials(list(groups), libraries, assets, has_colors=colors is not None)
    is_textured = any(material.image for material in materials.values())
    uv = parse_number_rows(coordinates if is_textured else [], 2)[:, :2]
    return [
        _build_part(group, materials[name], table[:, :3], colors, uv, assets)
        for name, group in groups.items()
    ]


def _resolve_materials(
    names: list[str], library_lines: list[str], assets: Assets, *, has_colors: bool
) -> dict[str, Material]:
    """Return the material of each `usemtl` name, where "" stands for faces before any `usemtl`."""
    libraries = [
        library
        for line in dict.fromkeys(filter(None, library_lines))
        # A space may separate two file names, or be part of one.
        for library in ([line] if assets.find_file(line) else re.split(r"(?i)(?<=\.mtl)\s+", line))
    ]
    has_all_libraries = all(map(assets.find_file, libraries))
    implied_library = f"{assets.path.stem}.mtl"
    if not (libraries and has_all_libraries) and assets.find_file(implied_library):
        libraries.append(implied_library)
    defined: dict[str, Material] = {}
    for library in libraries:  # the first definition takes precedence
        defined = _read_material_library(library, assets) | defined
    folded = {fold_name(name): material for name, material in defined.items()}
    if names == [""] and len(defined) == 1:
        (defined[""],) = defined.values()

    materials, warnings = {}, []
    for name in names:
        material = defined.get(name) or folded.get(fold_name(name))
        materials[name] = material or Material()
        if material:
            warnings += [f"its material {name!r} {warning}" for warning in material.warnings]
        elif name and name not in _NO_MATERIAL_NAMES and has_all_libraries:
            source = ", ".join(libraries) or f"{implied_library} (missing, and there is no mtllib)"
            warnings.append(f"its material {name!r} is not defined in {source}")
        elif names == [""] and defined:
            warnings.append(f"has no usemtl to select one of its {len(defined)} materials")
    if not has_colors:  # vertex colors replace a material's color
        assets.warnings += warnings
    return materials


def _read_material_library(name: str, assets: Assets) -> dict[str, Material]:
    try:
        materials = _parse_material_library(decode_text(assets.read_file(name)))
    except FormatError as error:
        assets.warnings.append(str(error))
        return {}
    library_path = assets.find_file(name) or assets.path
    for material in materials.values():  # an image path is relative to the library or to the mesh
        if material.image and (path := assets.find_file(material.image, library_path.parent)):
            material.image = os.path.relpath(path, assets.path.parent)
    return materials


def _parse_material_library(text: str) -> dict[str, Material]:
    blocks: dict[str, dict[str, str]] = {}
    block: dict[str, str] = {}
    for key, value in re.findall(r"(?m)^[ \t]*(\w+)[ \t]+(\S.*)", re.sub(r"[ \t]#.*", "", text)):
        if key.lower() == "newmtl":
            block = blocks[" ".join(value.split())] = {}
        else:
            block[key.lower()] = value.strip()
    return {name: _parse_material(block) for name, block in blocks.items()}


def _parse_material(block: dict[str, str]) -> Material:
    material = Material(image=block.get("map_kd", ""))
    if (color := _parse_numbers(block.get("kd", "").split()[:3])) and len(color) != 2:
        material.color[:3] = color  # one number is a gray
    elif not material.image:
        material.warnings.append(f"has no map_Kd and no RGB color: Kd is {block.get('kd')!r}")
    opacity_text = block.get("d", block.get("tr", "1"))
    if opacity := _parse_numbers(opacity_text.split()[-1:]):
        # Some exporters write "Tr 1" for opaque.
        material.color[3] = opacity[0] if "d" in block else 1 - opacity[0] % 1
    else:
        material.warnings.append(f"has an invalid d or Tr: {opacity_text!r}")
    while option := _OPTION.match(material.image):
        material.image, values = material.image[option.end() :], option[2].split()[:2]
        if option[1] in ("s", "o"):
            (material.scale if option[1] == "s" else material.offset)[: len(values)] = values
        elif option[1] == "clamp" and values == ["on"]:
            material.wrap = ("clamp", "clamp")
    return material


def _parse_numbers(words: list[str]) -> list[float]:
    """Parse finite numbers with a decimal point or comma. Any other word gives an empty list."""
    try:
        numbers = [float(word.rstrip(",").replace(",", ".")) for word in words]
    except ValueError:
        return []
    return numbers if np.isfinite(numbers).all() else []


def _build_part(
    group: _FaceGroup,
    material: Material,
    vertices: np.ndarray,
    vertex_colors: np.ndarray | None,
    uv: np.ndarray,
    assets: Assets,
) -> Part:
    corners, uv_corners, sizes = _parse_face_indices(group)
    triangles, _ = triangulate_polygons(vertices, corners, sizes)
    is_mapped = (uv_corners >= 0) & (uv_corners < len(uv))
    texture = assets.load_texture(material.image, wrap=material.wrap) if material.image else -1
    if texture >= 0 and not is_mapped.any():
        assets.warnings.append(f"its texture {material.image} is on faces without vt coordinates")
    if texture < 0 or not is_mapped.any():
        vertex_indices, faces = np.unique(corners, return_inverse=True)
        colors = np.tile(material.color, (len(vertex_indices), 1))
        if vertex_colors is not None:
            colors[:, :3] = vertex_colors[vertex_indices, :3]
        return Part(vertices[vertex_indices], faces[triangles], colors)

    # A vertex on a seam has several texture coordinates, and is duplicated for each.
    pairs, faces = np.unique(corners * len(uv) + uv_corners * is_mapped, return_inverse=True)
    vertex_indices, uv_indices = np.divmod(pairs, len(uv))
    color = (1, 1, 1, material.color[3])  # exporters write a Kd beside map_Kd that viewers ignore
    mapped = uv[uv_indices] * material.scale + material.offset
    return Part(vertices[vertex_indices], faces[triangles], color, mapped, texture)


def _parse_face_indices(group: _FaceGroup) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each corner's 0-based vertex and uv index (-1 if absent), and each face's size."""
    sizes = np.array([len(line.split()) for line in group.lines])
    text = " ".join(group.lines).replace("//", "/0/")
    # A corner is v, v/vt or v/vt/vn, and in nearly every file all have the same form.
    numbers = np.fromstring(text.replace("/", " "), np.int64, sep=" ")
    field_counts = [n for n in (1, 2, 3) if len(numbers) == n * sizes.sum()]
    if field_counts and (field_counts != [2] or not re.search(r"/\S*/", text)):
        indices = np.pad(numbers.reshape(-1, field_counts[0]), [(0, 0), (0, 1)])[:, :2]
    else:
        indices = np.array([[n or 0 for n in f"{c}/".split("/")[:2]] for c in text.split()], int)
    preceding_counts = np.reshape(group.preceding_counts, (-1, 2)).repeat(sizes, 0)
    corners, uv_corners = np.where(indices < 0, preceding_counts + indices, indices - 1).T
    return corners, uv_corners, sizes
