"""Each feature of glTF 2.0 against the shape or colors that the specification gives it."""

import base64
import io
import json

import numpy as np
import pytest
import trimesh
from PIL import Image
from trimesh.creation import box

from ssp3d.errors import InputError
from ssp3d.geometry import meshes
from ssp3d.geometry.mesh_files import read_mesh
from ssp3d.geometry.readers.gltf_document import Document
from ssp3d.rendering.ray_caster import MeshCamera, MeshRenderer

COMPONENTS = {"int8": 5120, "uint8": 5121, "int16": 5122, "uint16": 5123, "float32": 5126}
TRIANGLE = np.float32([[0, 0, 0], [1, 0, 0], [0, 0.5, 0.25]])
SQUARE = np.float32([[0, 0, 0], [1, 0, 0], [1, 1, 0], [0, 1, 0]])
UV = np.float32([[0, 1], [1, 1], [1, 0], [0, 0]])  # shows an image upright on SQUARE
QUADRANTS = np.uint8([[[255, 0, 0], [0, 255, 0]], [[0, 0, 255], [255, 255, 255]]])
QUARTER_TURN = [0, 0, 0.5**0.5, 0.5**0.5]  # about z
ROTATED = TRIANGLE[:, [1, 0, 2]] * [-1, 1, 1]


def to_data_uri(data):
    return "data:application/octet-stream;base64," + base64.b64encode(data).decode()


class GltfBuilder:
    """Builds a glTF file, by default with one node that refers to the first mesh."""

    def __init__(self, directory):
        self.path = directory / "a.gltf"
        self.json = {"asset": {"version": "2.0"}, "nodes": [{"mesh": 0}]}

    def add_item(self, kind, item):
        self.json.setdefault(kind, []).append(item)
        return len(self.json[kind]) - 1

    def add_buffer_view(self, data, **properties):
        buffer = self.add_item(
            "buffers", {"uri": to_data_uri(b"skip" + data), "byteLength": len(data) + 4}
        )
        view = {"buffer": buffer, "byteOffset": 4, "byteLength": len(data)}
        return self.add_item("bufferViews", view | properties)

    def add_accessor(self, values, **properties):
        """Add an accessor whose rows are interleaved with padding bytes."""
        rows = values.reshape(len(values), -1)
        padded = np.pad(rows.view(np.uint8), [(0, 0), (4, -rows[0].nbytes % 4)], constant_values=7)
        accessor = {
            "bufferView": self.add_buffer_view(padded.tobytes(), byteStride=padded.shape[1]),
            "byteOffset": 4,
            "componentType": COMPONENTS[values.dtype.name],
            "count": len(rows),
            "type": {1: "SCALAR", 16: "MAT4"}.get(rows.shape[1], f"VEC{rows.shape[1]}"),
            "normalized": values.dtype.kind != "f",
        }
        return self.add_item("accessors", accessor | properties)

    def add_mesh(self, positions, attributes=(), **properties):
        attributes = {"POSITION": self.add_accessor(positions), **dict(attributes)}
        return self.add_item("meshes", {"primitives": [{"attributes": attributes, **properties}]})

    def add_texture(self, pixels, kind="PNG", **properties):
        file = io.BytesIO()
        Image.fromarray(pixels.repeat(4, 0).repeat(4, 1)).save(file, kind, lossless=True)
        source = self.add_item("images", {"bufferView": self.add_buffer_view(file.getvalue())})
        return {"index": self.add_item("textures", properties or {"source": source})}

    def add_square(self, material, **attributes):
        attributes = {
            name: self.add_accessor(a) for name, a in ({"TEXCOORD_0": UV} | attributes).items()
        }
        self.add_mesh(SQUARE, attributes, mode=6, material=self.add_item("materials", material))

    def write_and_read(self, **options):
        self.path.write_text(json.dumps(self.json))
        return read_mesh(self.path, **options)

    def render_quadrants(self):
        """Return one pixel from each quadrant of the square, in row-major order."""
        image = MeshRenderer(self.write_and_read()).render(MeshCamera(90, 0, 2), 32)
        return image[[12, 12, 20, 20], [12, 20, 12, 20]]

    def render_hues(self):
        return " ".join(
            "".join(np.array(list("rgb"))[p[:3] > 100]) for p in self.render_quadrants()
        )


@pytest.fixture
def gltf(tmp_path):
    return GltfBuilder(tmp_path)


def assert_triangles(mesh, *expected):
    """Compare triangles and their winding, after fitting `expected` to the unit cube."""
    expected = np.array(expected, float)
    low, high = expected.min((0, 1)), expected.max((0, 1))
    expected = (expected - (low + high) / 2) / (high - low).max()

    def compute_descriptors(corners):
        return np.hstack([corners.mean(1), trimesh.triangles.cross(corners), corners.std(1)])

    np.testing.assert_allclose(
        compute_descriptors(mesh.vertices[mesh.faces]), compute_descriptors(expected), atol=0.01
    )


def make_pbr_material(**properties):
    return {"pbrMetallicRoughness": properties}


@pytest.mark.parametrize("kind", [np.int8, np.uint8, np.int16, np.uint16])
def test_quantized_positions_keep_their_scale(gltf, kind):
    gltf.add_mesh((TRIANGLE * np.iinfo(kind).max).round().astype(kind))
    gltf.add_item("nodes", {"mesh": gltf.add_mesh(TRIANGLE), "translation": [0, 0, 1]})
    gltf.json["extensionsRequired"] = ["KHR_mesh_quantization"]
    assert_triangles(gltf.write_and_read(), TRIANGLE, np.add(TRIANGLE, [0, 0, 1]))


@pytest.mark.parametrize(
    ("mode", "faces"),
    [
        (4, [[0, 1, 2]]),
        (5, [[0, 1, 2], [1, 3, 2], [2, 3, 4]]),
        (6, [[0, 1, 2], [0, 2, 3], [0, 3, 4]]),
    ],
)
@pytest.mark.parametrize("is_indexed", [False, True])
def test_read_gltf_reads_triangles_strips_and_fans(gltf, mode, faces, is_indexed):
    points = np.random.default_rng(0).random((5, 3), np.float32)
    if is_indexed:
        indices = gltf.add_accessor(np.uint8([4, 3, 2, 1, 0]), normalized=False)
        gltf.add_mesh(points[::-1].copy(), mode=mode, indices=indices)
    else:
        gltf.add_mesh(points, mode=mode)
    gltf.add_item("nodes", {"mesh": gltf.add_mesh(points * 9, mode=3)})  # lines have no surface
    assert_triangles(gltf.write_and_read(), *points[faces])


def test_node_transforms_compose_with_parents(gltf):
    gltf.add_mesh(TRIANGLE)
    gltf.add_item(
        "nodes", {"matrix": [1, 0, 0, 0, 0, 1, 0, 0, 0, 0, -1, 0, 0, 0, 3, 1], "children": [2]}
    )
    pose = {"scale": [2, 1, 1], "rotation": QUARTER_TURN, "translation": [1, 0, 1]}
    gltf.add_item("nodes", {"mesh": 0, **pose})
    mirrored = ROTATED * [1, 2, -1] + [1, 0, 2]
    assert_triangles(gltf.write_and_read(), TRIANGLE, mirrored[::-1])


def test_instance_transforms_compose_with_node(gltf, monkeypatch):
    gltf.add_mesh(TRIANGLE)
    attributes = {
        "TRANSLATION": gltf.add_accessor(np.float32([[0, 0, 0], [2, 0, 0]])),
        "ROTATION": gltf.add_accessor(np.int16(np.multiply([[0, 0, 0, 1], QUARTER_TURN], 32767))),
        "SCALE": gltf.add_accessor(np.float32([[1, 1, 1], [3, 1, 1]])),
    }
    instancing = {"EXT_mesh_gpu_instancing": {"attributes": attributes}}
    gltf.json["nodes"][0] |= {"scale": [2, 1, 1], "extensions": instancing}
    assert_triangles(gltf.write_and_read(), TRIANGLE * [2, 1, 1], ROTATED * [2, 3, 1] + [4, 0, 0])
    monkeypatch.setattr(meshes, "MAX_FACES", 1)
    with pytest.raises(InputError, match="2 faces"):
        gltf.write_and_read()


def test_read_gltf_keeps_only_visible_nodes_of_default_scene(gltf):
    gltf.add_mesh(SQUARE, mode=6)
    visible = gltf.add_item("nodes", {"mesh": gltf.add_mesh(TRIANGLE)})
    hidden = {"extensions": {"KHR_node_visibility": {"visible": False}}, "children": [3]}
    gltf.json["nodes"] += [hidden, {"mesh": 0}]
    gltf.json |= {"scene": 1, "scenes": [{"nodes": [0]}, {"nodes": [visible, 2]}]}
    assert_triangles(gltf.write_and_read(), TRIANGLE)


@pytest.mark.parametrize(("node", "weight"), [({}, 0.5), ({"weights": [1]}, 1)])
def test_sparse_morph_target_uses_default_weight(gltf, node, weight):
    sparse = {
        "count": 1,
        "indices": {"bufferView": gltf.add_buffer_view(b"\2"), "componentType": 5121},
        "values": {"bufferView": gltf.add_buffer_view(np.float32([0, 2, 0]).tobytes())},
    }
    shift = {"componentType": 5126, "count": 3, "type": "VEC3", "sparse": sparse}
    gltf.add_mesh(TRIANGLE, targets=[{"POSITION": gltf.add_item("accessors", shift)}])
    gltf.json["meshes"][0]["weights"] = [0.5]
    gltf.json["nodes"][0] |= node
    assert_triangles(
        gltf.write_and_read(), np.add(TRIANGLE, [[0, 0, 0], [0, 0, 0], [0, 2 * weight, 0]])
    )


def test_skin_is_posed_by_joints_only(gltf):
    joints = gltf.add_accessor(np.uint8([[0, 1, 0, 0]] * 3), normalized=False)
    weights = gltf.add_accessor(np.float32([[1, 0, 0, 0], [0.5, 0.5, 0, 0], [0, 1, 0, 0]]))
    gltf.add_mesh(TRIANGLE, {"JOINTS_0": joints, "WEIGHTS_0": weights})
    binds = np.float32([np.eye(4), trimesh.transformations.translation_matrix([0, -1, 0]).T])
    gltf.add_item("skins", {"joints": [1, 2], "inverseBindMatrices": gltf.add_accessor(binds)})
    gltf.json["nodes"] = [
        {"mesh": 0, "skin": 0, "scale": [9, 1, 1]},
        {},
        {"translation": [0, 3, 0]},
    ]
    assert_triangles(gltf.write_and_read(), np.add(TRIANGLE, [[0, 0, 0], [0, 1, 0], [0, 2, 0]]))


@pytest.mark.parametrize("up", ["z", "-x"])
def test_read_gltf_ignores_up_axis(tmp_path, up):
    box((1, 4, 2)).export(tmp_path / "post.glb")
    assert np.ptp(read_mesh(tmp_path / "post.glb", up=up).vertices, axis=0).tolist() == [
        0.25,
        1,
        0.5,
    ]


@pytest.mark.parametrize("written", ["red%20%C3%A9.", "red é."])
def test_external_files_are_resolved_by_uri(gltf, written):
    gltf.add_square(make_pbr_material(baseColorTexture=gltf.add_texture(QUADRANTS)))
    gltf.json["images"] = [{"uri": written + "png"}]
    content = base64.b64decode(gltf.json["buffers"][-1]["uri"].partition(",")[2])
    gltf.json["buffers"][-1]["uri"] = written + "bin"
    with pytest.raises(InputError, match=r"a\.gltf: needs red é\.bin"):
        gltf.write_and_read()
    gltf.path.with_name("red é.bin").write_bytes(content)
    assert "needs red é.png" in gltf.write_and_read().warnings[0]
    Image.fromarray(QUADRANTS).save(gltf.path.with_name("red é.png"))
    assert gltf.render_hues() == "r g b rgb"


@pytest.mark.parametrize("kind", [np.uint8, np.uint16])
def test_texture_uses_second_integer_coordinate_set(gltf, kind):
    material = make_pbr_material(baseColorTexture=gltf.add_texture(QUADRANTS) | {"texCoord": 1})
    gltf.add_square(material, TEXCOORD_0=UV * 0, TEXCOORD_1=(UV * np.iinfo(kind).max).astype(kind))
    assert gltf.render_hues() == "r g b rgb"


@pytest.mark.parametrize(
    ("transform", "wrap", "expected"),
    [
        ({"offset": [0.5, 0]}, 10497, "g r rgb b"),
        ({"offset": [0, 1], "scale": [1, -1]}, 10497, "b rgb r g"),
        # The specification's example: the lower left quadrant, rotated clockwise.
        ({"offset": [0, 1], "rotation": np.pi / 2, "scale": [0.5, 0.5]}, 33071, "b b b b"),
        ({"offset": [0, 1], "rotation": np.pi / 2}, 33071, "b r rgb g"),
        ({"offset": [1, 0]}, 33071, "g g rgb rgb"),
        ({"offset": [1, 0]}, 33648, "g r rgb b"),
    ],
)
def test_texture_transform_and_wrap_mode_are_applied(gltf, transform, wrap, expected):
    sampler = gltf.add_item("samplers", {"wrapS": wrap, "wrapT": wrap})
    texture = gltf.add_texture(QUADRANTS, source=0, sampler=sampler)
    gltf.add_square(
        make_pbr_material(
            baseColorTexture=texture | {"extensions": {"KHR_texture_transform": transform}}
        )
    )
    assert gltf.render_hues() == expected


@pytest.mark.parametrize(
    "material",
    [
        lambda t: make_pbr_material(baseColorTexture=t),
        lambda t: {"extensions": {"KHR_materials_pbrSpecularGlossiness": {"diffuseTexture": t}}},
        lambda t: (
            make_pbr_material(baseColorFactor=[0, 0, 0, 1])
            | {"emissiveFactor": [1, 1, 1], "emissiveTexture": t}
        ),
    ],
)
def test_webp_texture_is_read_from_each_material_type(gltf, material):
    gltf.add_square(
        material(
            gltf.add_texture(QUADRANTS, "WEBP", extensions={"EXT_texture_webp": {"source": 0}})
        )
    )
    assert gltf.render_hues() == "r g b rgb"


@pytest.mark.parametrize("tint", [np.float32([0.2, 1, 1]), np.uint8([51, 255, 255, 0])])
def test_vertex_colors_are_linear_and_multiply_factor(gltf, tint):
    gltf.add_square(
        make_pbr_material(baseColorFactor=[1, 0.5, 0, 1]), COLOR_0=np.tile(tint, (4, 1))
    )
    srgb = [1.055 * linear ** (1 / 2.4) - 0.055 for linear in (0.2, 0.5)]
    np.testing.assert_allclose(gltf.write_and_read().colors, [[*srgb, 0, 1]] * 4, atol=0.01)


@pytest.mark.parametrize(
    ("material", "alphas"),
    [
        ({}, [255, 255, 255, 255]),
        ({"alphaMode": "BLEND"}, [0, 140, 200, 255]),  # glass is at least 55% opaque
        ({"alphaMode": "MASK"}, [0, 0, 255, 255]),
        ({"alphaMode": "MASK", "alphaCutoff": 0.9}, [0, 0, 0, 255]),
        ({"extensions": {"KHR_materials_transmission": {"transmissionFactor": 1}}}, [140] * 4),
    ],
)
def test_alpha_mode_sets_opacity(gltf, material, alphas):
    texture = gltf.add_texture(np.dstack([QUADRANTS, np.uint8([[0, 20], [200, 255]])]))
    gltf.add_square(make_pbr_material(baseColorTexture=texture) | material)
    assert gltf.render_quadrants()[:, 3].tolist() == alphas


def test_fully_masked_primitive_is_dropped(gltf):
    gltf.add_square(make_pbr_material(baseColorFactor=[1, 1, 1, 0.2]) | {"alphaMode": "MASK"})
    gltf.add_item("nodes", {"mesh": gltf.add_mesh(TRIANGLE)})
    assert_triangles(gltf.write_and_read(), TRIANGLE)


@pytest.mark.parametrize(
    ("change", "pattern"),
    [
        ({"extensionsRequired": ["EXT_meshopt_compression"]}, "EXT_meshopt_compression"),
        ({"extensionsRequired": ["ACME_booleans"]}, "ACME_booleans"),
        ({"asset": {"version": "1.0"}}, "1.0"),
        ({"nodes": [{"children": [0]}], "scenes": [{"nodes": [0]}]}, "nodes"),
        ({"buffers": [{"uri": to_data_uri(b"short")}]}, "truncated"),
    ],
)
def test_read_gltf_rejects_unsupported_file(gltf, change, pattern):
    gltf.add_mesh(TRIANGLE)
    gltf.json |= change
    with pytest.raises(InputError, match=f"a.gltf: .*{pattern}"):
        gltf.write_and_read()


@pytest.mark.parametrize(
    ("counts", "pattern"),
    [
        ({"nodes": 2000, "primitives": 2000, "indices": 12}, "16,000,000 faces"),
        ({"instances": 12_000_000}, "12,000,000 faces"),
        ({"instances": 2_000_000}, "2,000,000 instances"),
        ({"nodes": 2000, "primitives": 2000}, "4,000,000 primitives"),
        ({"nodes": 2000, "targets": 999}, "2,000,000 accessor references"),
        ({"nodes": 2000, "vertices": 1_000_000}, "2,000,000,000 accessor rows"),
        ({"instances": -5}, "-5"),
    ],
)
def test_expansion_is_rejected_before_any_accessor_is_read(gltf, monkeypatch, counts, pattern):
    positions = gltf.add_accessor(TRIANGLE, count=counts.get("vertices", 3))
    primitive = {
        "attributes": {"POSITION": positions},
        "indices": gltf.add_accessor(np.uint8([0, 1, 2]), count=counts.get("indices", 3)),
        "targets": [{"POSITION": positions}] * counts.get("targets", 0),
    }
    attributes = {"TRANSLATION": gltf.add_accessor(TRIANGLE, count=counts.get("instances", 1))}
    node = {"mesh": 0, "extensions": {"EXT_mesh_gpu_instancing": {"attributes": attributes}}}
    gltf.json["meshes"] = [{"primitives": [primitive] * counts.get("primitives", 1)}]
    gltf.json["nodes"] = [node] * counts.get("nodes", 1)
    monkeypatch.delattr(Document, "read_accessor")
    with pytest.raises(InputError, match=f"a.gltf: .*{pattern}"):
        gltf.write_and_read()


def test_oversized_zero_filled_accessor_is_rejected(gltf):
    gltf.add_mesh(TRIANGLE)
    gltf.json["accessors"] = [{"componentType": 5126, "count": 29_000_000, "type": "VEC3"}]
    with pytest.raises(InputError, match=r"29,000,000 rows.*4,000,000"):
        gltf.write_and_read()


def test_exponentially_shared_nodes_are_rejected(gltf):
    gltf.add_mesh(TRIANGLE)
    gltf.json["nodes"] = [{"children": [index + 1] * 1000} for index in range(9)] + [{"mesh": 0}]
    with pytest.raises(InputError, match="nodes"):
        gltf.write_and_read()


@pytest.mark.parametrize(("properties", "coordinate_set"), [({}, 1), ({"name": "no source"}, 0)])
def test_unusable_texture_gives_warning(gltf, properties, coordinate_set):
    texture = gltf.add_texture(QUADRANTS, **properties) | {"texCoord": coordinate_set}
    gltf.add_square(make_pbr_material(baseColorTexture=texture))
    (warning,) = gltf.write_and_read().warnings
    assert "texture 0" in warning
