"""The glTF 2.0 and GLB reader. It reads the default scene without animation."""

import math
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ssp3d.geometry.meshes import check_face_count
from ssp3d.geometry.readers.assets import Assets, Wrap
from ssp3d.geometry.readers.gltf_document import Document, Json, check_limit, get_extension
from ssp3d.geometry.readers.parts import WHITE, FormatError, Part, check_indices

# Limits on the expanded scene, in which a mesh counts once for each node that refers to it.
SCENE_LIMITS = {
    "nodes": 1_000_000,
    "instances": 1_000_000,
    "primitives": 200_000,
    "accessor references": 1_000_000,
    "accessor rows": 1_000_000_000,
}

# glTF's factors and vertex colors are linear, and its textures are sRGB. Approximating the sRGB
# curve by a power makes their product the same in both color spaces.
_GAMMA = 2.2
_WRAPS: dict[int, Wrap] = {33071: "clamp", 33648: "mirror"}

_TRIANGLES, _STRIP, _FAN = 4, 5, 6  # the lower modes are points and lines
_INSTANCE_ATTRIBUTES = ("TRANSLATION", "ROTATION", "SCALE")


class _SceneNode(NamedTuple):
    """One occurrence of a node in a depth-first traversal."""

    node_index: int
    depth: int
    is_visible: bool


def read_gltf(data: bytes, assets: Assets, hidden_name: str | None = None) -> list[Part]:
    """Read the visible nodes. The subtree of a node named `hidden_name` is invisible too."""
    document = Document(data, assets)
    meshes = document.json.get("meshes", [])
    nodes = document.json.get("nodes") or [{"mesh": index} for index in range(len(meshes))]
    children = {child for node in nodes for child in node.get("children", ())}
    roots = scene_roots = [index for index in range(len(nodes)) if index not in children]
    if scenes := document.json.get("scenes"):
        scene_roots = scenes[document.json.get("scene", 0)].get("nodes", [])
    scene = list(_traverse_nodes(nodes, scene_roots, hidden_name))
    visible_nodes = [nodes[entry.node_index] for entry in scene if entry.is_visible]
    primitives = {
        index: [p for p in meshes[index]["primitives"] if _count_faces(p, document)]
        for index in {node["mesh"] for node in visible_nodes if "mesh" in node}
    }
    _check_scene_size(visible_nodes, primitives, document)

    joint_poses = {}
    if "skins" in document.json:  # a joint may be outside the scene
        all_poses = _compute_poses(nodes, list(_traverse_nodes(nodes, roots)))
        joint_poses = {entry.node_index: pose for entry, pose in all_poses}
    parts = []
    for entry, pose in _compute_poses(nodes, scene):
        node = nodes[entry.node_index]
        if not entry.is_visible or not primitives.get(node.get("mesh")):
            continue
        instance_transforms = pose @ _read_instance_transforms(node, document)
        weights = node.get("weights", meshes[node["mesh"]].get("weights", ()))
        for primitive in primitives[node["mesh"]]:
            attributes, transforms = primitive["attributes"], instance_transforms
            vertices = _apply_morph_targets(primitive, weights, document)
            if "skin" in node and "JOINTS_0" in attributes:  # skinning ignores the node's pose
                vertices = _apply_skin(vertices, attributes, node["skin"], joint_poses, document)
                transforms = np.eye(4)[None]
            part = Part(vertices, _read_faces(primitive, len(vertices), document))
            parts.append(_instantiate_part(_apply_material(part, primitive, document), transforms))
    return parts


def _check_scene_size(
    nodes: list[Json], primitives: dict[int, list[Json]], document: Document
) -> None:
    """Check the expanded scene against the limits, from the JSON's counts alone."""
    mesh_counts = {
        index: _count_mesh_elements(mesh, document) for index, mesh in primitives.items()
    }
    totals: Counter[str] = Counter()
    for node in (node for node in nodes if "mesh" in node):
        counts = mesh_counts[node["mesh"]]
        accessors = [index for index in _get_instance_accessors(node) if index is not None]
        instance_count = max([1, *map(document.get_row_count, accessors)])
        totals.update(
            counts, faces=counts["faces"] * (instance_count - 1), instances=instance_count
        )
        if "skin" in node:  # each primitive reads all joint matrices
            joint_count = len(document.json["skins"][node["skin"]]["joints"])
            totals["accessor rows"] += joint_count * counts["primitives"]
    check_face_count(totals["faces"], document.assets.path)
    for name, limit in SCENE_LIMITS.items():
        check_limit(totals[name], limit, name)


def _count_mesh_elements(primitives: list[Json], document: Document) -> dict[str, int]:
    accessors = []
    for primitive in primitives:
        accessors += primitive["attributes"].values()
        accessors += [t["POSITION"] for t in primitive.get("targets", ()) if "POSITION" in t]
    return {
        "faces": sum(_count_faces(primitive, document) for primitive in primitives),
        "primitives": len(primitives),
        "accessor references": len(accessors),
        "accessor rows": sum(map(document.get_row_count, accessors)),
    }


def _count_faces(primitive: Json, document: Document) -> int:
    mode, attributes = primitive.get("mode", _TRIANGLES), primitive["attributes"]
    if "POSITION" not in attributes or mode < _TRIANGLES:
        return 0
    index_count = document.get_row_count(primitive.get("indices", attributes["POSITION"]))
    return max(index_count - 2, 0) if mode in (_STRIP, _FAN) else index_count // 3


def _apply_material(part: Part, primitive: Json, document: Document) -> Part:
    attributes = primitive["attributes"]
    if "material" not in primitive and "COLOR_0" not in attributes:
        return part
    material = document.json["materials"][primitive["material"]] if "material" in primitive else {}
    factor, reference = _get_base_color(material)
    colors = np.tile(np.array(factor, float), (len(part.vertices), 1))
    if "COLOR_0" in attributes:
        vertex_colors = document.read_accessor(attributes["COLOR_0"])
        colors[:, : vertex_colors.shape[1]] *= vertex_colors
    colors[:, :3] = colors[:, :3].clip(min=0) ** (1 / _GAMMA)

    # OPAQUE is treated as MASK with a cutoff of 0.
    mode = material.get("alphaMode")
    cutoff = material.get("alphaCutoff", 0.5) if mode == "MASK" else 0
    if mode != "BLEND":
        part = part._replace(faces=part.faces[(colors[part.faces, 3] >= cutoff).any(1)])
        colors[:, 3] = 1
    transmission = get_extension(material, "KHR_materials_transmission")
    if "transmissionTexture" not in transmission:  # a texture would vary it over the surface
        colors[:, 3] *= 1 - transmission.get("transmissionFactor", 0)
    part = part._replace(colors=colors)

    if reference is None:
        return part
    if (uv := _read_texture_coordinates(reference, attributes, document)) is None:
        document.assets.warnings.append(
            f"its texture {reference['index']} is on a primitive without TEXCOORD coordinates"
        )
        return part
    texel_cutoff = None if mode == "BLEND" else cutoff / max(factor[3], 1e-6)
    return part._replace(uv=uv, texture=_load_texture(reference["index"], texel_cutoff, document))


def _get_base_color(material: Json) -> tuple[list[float], Json | None]:
    """Return the RGBA factor, and the reference to the texture that it multiplies."""
    if specular_glossiness := get_extension(material, "KHR_materials_pbrSpecularGlossiness"):
        factor, reference = (
            specular_glossiness.get("diffuseFactor", WHITE),
            specular_glossiness.get("diffuseTexture"),
        )
    else:
        base = material.get("pbrMetallicRoughness", {})
        factor, reference = base.get("baseColorFactor", WHITE), base.get("baseColorTexture")
    if not any(factor[:3]) and any(material.get("emissiveFactor", ())):  # common in scans
        return [*material["emissiveFactor"], factor[3]], material.get("emissiveTexture")
    return factor, reference


def _read_texture_coordinates(
    reference: Json, attributes: Json, document: Document
) -> np.ndarray | None:
    """Return `(V, 2)` texture coordinates with v up; glTF's v points down."""
    transform = get_extension(reference, "KHR_texture_transform")
    name = f"TEXCOORD_{transform.get('texCoord', reference.get('texCoord', 0))}"
    if name not in attributes:
        return None
    angle = transform.get("rotation", 0)
    cos, sin = math.cos(angle), math.sin(angle)
    uv = document.read_accessor(attributes[name]) * transform.get("scale", 1)
    u, v = (uv @ [[cos, -sin], [sin, cos]] + transform.get("offset", 0)).T
    return np.column_stack([u, 1 - v])


def _load_texture(index: int, cutoff: float | None, document: Document) -> int:
    texture = document.json["textures"][index]
    # WebP, AVIF and KTX2 images are named by extensions, with the plain source as their fallback.
    sources = [
        s["source"] for s in (texture, *texture.get("extensions", {}).values()) if "source" in s
    ]
    if not sources:
        document.assets.warnings.append(f"its texture {index} has no source image")
        return -1
    image = document.json["images"][sources[0]]
    uri = image.get("uri", "")
    sampler = document.json["samplers"][texture["sampler"]] if "sampler" in texture else {}
    wrap_u, wrap_v = (_WRAPS.get(sampler.get(axis, 0), "repeat") for axis in ("wrapS", "wrapT"))
    is_file = uri and not uri.startswith("data:")
    return document.assets.load_texture(
        uri if is_file else f"{image.get('mimeType', 'image')} number {sources[0]}",
        lambda: (
            document.read_uri(uri) if uri else bytes(document.read_buffer_view(image["bufferView"]))
        ),
        cutoff=cutoff,
        wrap=(wrap_u, wrap_v),
    )


def _traverse_nodes(
    nodes: list[Json], roots: list[int], hidden_name: str | None = None
) -> Iterator[_SceneNode]:
    stack = [_SceneNode(index, 0, True) for index in reversed(roots)]
    node_count = len(stack)
    while stack:
        index, depth, is_visible = stack.pop()
        node = nodes[index]
        children = node.get("children", ())
        node_count += len(children)
        # Nodes may have only one parent, but some exporters share them, and viewers allow it.
        if depth > len(nodes) or node_count > 100 * len(nodes):
            raise FormatError("its nodes do not form a tree")
        check_limit(node_count, SCENE_LIMITS["nodes"], "or more nodes")
        is_visible &= get_extension(node, "KHR_node_visibility").get("visible", True)
        is_visible &= hidden_name is None or node.get("name") != hidden_name
        yield _SceneNode(index, depth, is_visible)
        stack += [_SceneNode(child, depth + 1, is_visible) for child in reversed(children)]


def _compute_poses(
    nodes: list[Json], scene: list[_SceneNode]
) -> Iterator[tuple[_SceneNode, np.ndarray]]:
    """Yield each entry of a depth-first traversal with its `(4, 4)` world transform."""
    ancestor_poses = [np.eye(4)]
    for entry in scene:
        node = nodes[entry.node_index]
        if "matrix" in node:
            transform = np.reshape(node["matrix"], (4, 4)).T
        else:
            transform = _compose_transforms(*map(node.get, ("translation", "rotation", "scale")))[0]
        ancestor_poses[entry.depth + 1 :] = [ancestor_poses[entry.depth] @ transform]
        yield entry, ancestor_poses[-1]


def _compose_transforms(
    translation: np.ndarray | None, rotation: np.ndarray | None, scale: np.ndarray | None
) -> np.ndarray:
    """Return `(N, 4, 4)` matrices that scale, rotate by (x, y, z, w) quaternions and translate."""
    from scipy.spatial.transform import Rotation

    linear = np.eye(3) if rotation is None else Rotation.from_quat(rotation).as_matrix()
    linear = linear * np.reshape((1, 1, 1) if scale is None else scale, (-1, 1, 3))
    shift = np.reshape((0, 0, 0) if translation is None else translation, (-1, 3))
    matrices = np.tile(np.eye(4), (max(len(linear), len(shift)), 1, 1))
    matrices[:, :3, :3], matrices[:, :3, 3] = linear, shift
    return matrices


def _get_instance_accessors(node: Json) -> list[int | None]:
    attributes = get_extension(node, "EXT_mesh_gpu_instancing").get("attributes", {})
    return [attributes.get(name) for name in _INSTANCE_ATTRIBUTES]


def _read_instance_transforms(node: Json, document: Document) -> np.ndarray:
    return _compose_transforms(
        *(None if i is None else document.read_accessor(i) for i in _get_instance_accessors(node))
    )


def _apply_morph_targets(primitive: Json, weights: list[float], document: Document) -> np.ndarray:
    vertices = document.read_accessor(primitive["attributes"]["POSITION"])
    for weight, target in zip(weights, primitive.get("targets", ()), strict=False):
        if weight and "POSITION" in target:
            vertices += weight * document.read_accessor(target["POSITION"])
    return vertices


def _apply_skin(
    vertices: np.ndarray,
    attributes: Json,
    skin_index: int,
    poses: dict[int, np.ndarray],
    document: Document,
) -> np.ndarray:
    skin = document.json["skins"][skin_index]
    joints = np.stack([poses[index] for index in skin["joints"]])  # (J, 4, 4)
    if "inverseBindMatrices" in skin:
        inverse_binds = document.read_accessor(skin["inverseBindMatrices"])[: len(joints)]
        joints = joints @ inverse_binds.reshape(-1, 4, 4).mT
    points = np.column_stack([vertices, np.ones(len(vertices))])
    skinned = np.zeros((len(vertices), 4))
    for name in (name for name in attributes if name.startswith("JOINTS_")):
        indices = document.read_accessor(attributes[name]).astype(int)
        weights = document.read_accessor(attributes[name.replace("JOINTS", "WEIGHTS")])
        for index, weight in zip(indices.T, weights.T, strict=True):
            skinned += np.einsum("v,vij,vj->vi", weight, joints[index * (weight > 0)], points)
    weight_sums = skinned[:, 3:]  # quantized weights may not sum to 1
    return np.divide(skinned[:, :3], weight_sums, out=vertices.copy(), where=weight_sums > 0)


def _read_faces(primitive: Json, vertex_count: int, document: Document) -> np.ndarray:
    has_indices = "indices" in primitive
    order = document.read_accessor(primitive["indices"]) if has_indices else np.arange(vertex_count)
    order = order.reshape(len(order)).astype(np.int64)  # only scalars, as `_count_faces` assumes
    check_indices(order, vertex_count)
    mode, i = primitive.get("mode", _TRIANGLES), np.arange(len(order) - 2)
    if mode == _STRIP:
        return order[np.column_stack([i, i + 1 + i % 2, i + 2 - i % 2])]
    if mode == _FAN:
        return order[np.column_stack([i + 1, i + 2, 0 * i])]
    return order[: len(order) // 3 * 3].reshape(-1, 3)


def _instantiate_part(part: Part, transforms: np.ndarray) -> Part:
    """Copy `part` for each of `(N, 4, 4)` transforms. A reflection also reverses the winding."""
    # Primitives often share one vertex array, of which each uses a part.
    vertex_indices, faces = np.unique(part.faces, return_inverse=True)
    faces, linear = faces.reshape(-1, 3), transforms[:, :3, :3]
    vertices = part.vertices[vertex_indices] @ linear.mT + transforms[:, None, :3, 3]  # (N, V, 3)
    faces = np.where(np.linalg.det(linear)[:, None, None] < 0, faces[:, ::-1], faces)  # (N, F, 3)
    faces += np.arange(len(transforms))[:, None, None] * len(vertex_indices)
    colors, uv = (
        np.tile(np.asarray(values)[vertex_indices], (len(transforms), 1))
        if np.ndim(values) == 2
        else values
        for values in (part.colors, part.uv)
    )
    return Part(vertices.reshape(-1, 3), faces.reshape(-1, 3), colors, uv, part.texture)
