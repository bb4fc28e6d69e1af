import importlib.util
import re
import sys

import numpy as np
import pytest
import trimesh

from ssp3d.errors import InputError
from ssp3d.geometry.mesh_files import read_mesh
from ssp3d.geometry.operations import voxelise

requires_cascadio = pytest.mark.skipif(
    importlib.util.find_spec("cascadio") is None, reason="needs the extra `formats`"
)

PREAMBLE = """ISO-10303-21;
HEADER;
FILE_DESCRIPTION((''),'2;1');
FILE_NAME('Gehäuse #999','',(''),(''),'','','');
FILE_SCHEMA(('AUTOMOTIVE_DESIGN'));
ENDSEC;
DATA;
#1=APPLICATION_CONTEXT('design');
#2=PRODUCT('part','part','',(#3));
#3=PRODUCT_CONTEXT('',#1,'mechanical');
#4=PRODUCT_DEFINITION_FORMATION('','',#2);
#5=PRODUCT_DEFINITION_CONTEXT('part definition',#1,'design');
#6=PRODUCT_DEFINITION('design','',#4,#5);
#7=PRODUCT_DEFINITION_SHAPE('','',#6);
#8=(LENGTH_UNIT()NAMED_UNIT(*)SI_UNIT(.MILLI.,.METRE.));
#9=(NAMED_UNIT(*)PLANE_ANGLE_UNIT()SI_UNIT($,.RADIAN.));
#10=(GEOMETRIC_REPRESENTATION_CONTEXT(3)GLOBAL_UNIT_ASSIGNED_CONTEXT((#8,#9))
REPRESENTATION_CONTEXT('',''));
#11=ADVANCED_BREP_SHAPE_REPRESENTATION('',(#13),#10);
#12=SHAPE_DEFINITION_REPRESENTATION(#7,#11);
#13=MANIFOLD_SOLID_BREP('',#14);
#14=CLOSED_SHELL('',(#40,#41));
#15=COLOUR_RGB('',0.8,0.4,0.);
#16=FILL_AREA_STYLE_COLOUR('',#15);
#17=FILL_AREA_STYLE('',(#16));
#18=SURFACE_STYLE_FILL_AREA(#17);
#19=SURFACE_SIDE_STYLE('',(#18));
#20=SURFACE_STYLE_USAGE(.BOTH.,#19);
#21=PRESENTATION_STYLE_ASSIGNMENT((#20));
#22=STYLED_ITEM('',(#21),#13);
#23=MECHANICAL_DESIGN_GEOMETRIC_PRESENTATION_REPRESENTATION('',(#22),#10);
"""
# A hemisphere with its flat face on z = 0.
DOME = """#24=CARTESIAN_POINT('',(0.,0.,0.));
#25=DIRECTION('',(0.,0.,1.));
#26=DIRECTION('',(1.,0.,0.));
#27=AXIS2_PLACEMENT_3D('',#24,#25,#26);
#28=CARTESIAN_POINT('',({radius:f},0.,0.));
#29=VERTEX_POINT('',#28);
#30=CIRCLE('',#27,{radius:f});
#31=EDGE_CURVE('',#29,#29,#30,.T.);
#32=ORIENTED_EDGE('',*,*,#31,.T.);
#33=ORIENTED_EDGE('',*,*,#31,.F.);
#34=EDGE_LOOP('',(#32));
#35=EDGE_LOOP('',(#33));
#36=FACE_BOUND('',#34,.T.);
#37=FACE_BOUND('',#35,.T.);
#38=SPHERICAL_SURFACE('',#27,{radius:f});
#39=PLANE('',#27);
#40=ADVANCED_FACE('',(#36),#38,.T.);
#41=ADVANCED_FACE('',(#37),#39,.F.);
ENDSEC;
END-ISO-10303-21;
"""


def write_dome(directory, radius=10.0, replacement=("", "")):
    path = directory / "dôme.STEP"
    path.write_text((PREAMBLE + DOME.format(radius=radius)).replace(*replacement), "cp1252")
    return path


@requires_cascadio
@pytest.mark.parametrize("radius", [0.5, 2000.0])
def test_read_step_preserves_shape_axes_and_color(tmp_path, radius):
    mesh = read_mesh(write_dome(tmp_path, radius), up="z")
    solid = trimesh.Trimesh(mesh.vertices, mesh.faces)
    assert solid.volume == pytest.approx(np.pi / 12, rel=0.02)
    np.testing.assert_allclose(solid.center_mass, [0, 3 / 16 - 1 / 4, 0], atol=0.005)
    np.testing.assert_allclose(mesh.colors[0], [0.8, 0.4, 0, 1], atol=0.02)
    assert voxelise(mesh, 16, backend="builtin")[8, 4:12, 8].all()


@pytest.mark.parametrize(
    ("replacement", "pattern"),
    [
        (("END-ISO-10303-21;", ""), "truncated"),
        (("#39=PLANE('',#27);", ""), "#39"),
        (("#39=", "#50=DOCUMENT_FILE('leg.stp','','',#1,'',$);\n#39="), "leg.stp"),
        pytest.param(("DATA;", "DATE;"), "STEP", marks=requires_cascadio),
    ],
)
def test_read_step_rejects_incomplete_file(tmp_path, replacement, pattern):
    with pytest.raises(InputError, match=f"dôme.STEP: .*{pattern}"):
        read_mesh(write_dome(tmp_path, replacement=replacement))


def test_read_step_names_extra_if_cascadio_is_missing(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "cascadio", None)
    with pytest.raises(InputError, match=r"dôme\.STEP: .*extra `formats`"):
        read_mesh(write_dome(tmp_path))


def write_with_entities(directory, entities, replacement=("", "")):
    path = write_dome(directory, replacement=("#39=", f"{entities}\n#39="))
    path.write_text(path.read_text("cp1252").replace(*replacement), "cp1252")
    return path


def write_two_domes(directory, entities, second_body="MANIFOLD_SOLID_BREP('a;b',#114)"):
    """Write the dome #13, and a dome #113 of twice its radius that faces the other way."""
    second = DOME.format(radius=20).partition("ENDSEC")[0].replace("0.,0.,1.", "0.,0.,-1.")
    second = re.sub(r"#(\d+)", r"#1\1", second + "#14=CLOSED_SHELL('',(#40,#41));")
    entities = f"{second}#113={second_body};#122=STYLED_ITEM('',(#21),#113);{entities}"
    return write_with_entities(directory, entities, ("(#13)", "(#13, /* #9 */\n#113)"))


def assert_extents(mesh, expected):
    np.testing.assert_allclose(np.ptp(mesh.vertices, axis=0), expected, atol=0.02)


@requires_cascadio
@pytest.mark.parametrize(
    ("entities", "depth"),
    [
        ("#200=INVISIBILITY((#122));", 0.5),
        ("#200 = INVISIBILITY ( ( #113 ) ) ;", 0.5),
        ("#200=INVISIBILITY((#201));#201=OVER_RIDING_STYLED_ITEM('',(#21),#113,#122);", 0.5),
        ("#200=INVISIBILITY((#201));#201=PRESENTATION_LAYER_ASSIGNMENT('#13','',(#113));", 0.5),
        ("#200=INVISIBILITY((#201));#201=PRESENTATION_LAYER_ASSIGNMENT('','',(#122));", 0.5),
        (
            "#200=INVISIBILITY((#201));#201=PRESENTATION_LAYER_ASSIGNMENT('','',(#113));"
            "#202=PRESENTATION_LAYER_ASSIGNMENT('visible','',(#113));",
            0.75,
        ),
        ("#200=INVISIBILITY((#27));", 0.75),
        ("/* #200=INVISIBILITY((#122)); */", 0.75),
    ],
)
def test_read_step_skips_hidden_solid(tmp_path, entities, depth):
    mesh = read_mesh(write_two_domes(tmp_path, entities))
    assert_extents(mesh, [1, 1, depth])
    assert not mesh.warnings
    if depth == 0.5:  # only the first dome has a color
        np.testing.assert_allclose(mesh.colors - [0.8, 0.4, 0, 1], 0, atol=0.02)


@requires_cascadio
@pytest.mark.parametrize(("hidden", "depth"), [("#122", 0.5), ("#114", 0.5), ("#27", 0.75)])
def test_read_step_skips_hidden_surface(tmp_path, hidden, depth):
    surface = "SHELL_BASED_SURFACE_MODEL('',(#114))"
    mesh = read_mesh(write_two_domes(tmp_path, f"#200=INVISIBILITY(({hidden}));", surface))
    assert_extents(mesh, [1, 1, depth])


@requires_cascadio
@pytest.mark.parametrize("hidden", ["#22,#122", "#11"])
def test_read_step_reads_all_bodies_if_all_are_hidden(tmp_path, hidden):
    mesh = read_mesh(write_two_domes(tmp_path, f"#200=INVISIBILITY(({hidden}));"))
    assert_extents(mesh, [1, 1, 0.75])
    assert "hidden" in mesh.warnings[0]


ASSEMBLY = """#50=PRODUCT('assembly','assembly','',(#3));
#51=PRODUCT_DEFINITION_FORMATION('','',#50);
#52=PRODUCT_DEFINITION('design','',#51,#5);
#53=PRODUCT_DEFINITION_SHAPE('','',#52);
#54=SHAPE_REPRESENTATION('',(#27,#101,#201,#301),#10);
#55=SHAPE_DEFINITION_REPRESENTATION(#53,#54);
"""
INSTANCE = """#{n}00=CARTESIAN_POINT('',({x}.,0.,0.));
#{n}01=AXIS2_PLACEMENT_3D('',#{n}00,#25,#26);
#{n}02=NEXT_ASSEMBLY_USAGE_OCCURRENCE('{n}','copy','',#52,#6,$);
#{n}03=PRODUCT_DEFINITION_SHAPE('','',#{n}02);
#{n}04=ITEM_DEFINED_TRANSFORMATION('','',#27,#{n}01);
#{n}05=(REPRESENTATION_RELATIONSHIP('','',#11,#54)
REPRESENTATION_RELATIONSHIP_WITH_TRANSFORMATION(#{n}04)SHAPE_REPRESENTATION_RELATIONSHIP());
#{n}06=CONTEXT_DEPENDENT_SHAPE_REPRESENTATION(#{n}05,#{n}03);
"""


@requires_cascadio
@pytest.mark.parametrize(
    ("style", "length"),
    [
        ("CONTEXT_DEPENDENT_OVER_RIDING_STYLED_ITEM('',(#21),#13,#22,(#305))", 40),
        (
            "STYLED_ITEM('',(#62),#13);#62=PRESENTATION_STYLE_BY_CONTEXT((#20),#63);"
            "#63=SHAPE_REPRESENTATION('',(#301),#10);#64=SHAPE_DEFINITION_REPRESENTATION(#303,#63)",
            40,
        ),
        ("CONTEXT_DEPENDENT_OVER_RIDING_STYLED_ITEM('',(#21),#13,#22,(#205,#305))", 60),
    ],
)
def test_read_step_skips_only_hidden_instance_of_part(tmp_path, style, length):
    instances = "".join(INSTANCE.format(n=n, x=20 * n) for n in (1, 2, 3))
    entities = f"{ASSEMBLY}{instances}#60=INVISIBILITY((#61));#61={style};"
    mesh = read_mesh(write_with_entities(tmp_path, entities, ("(#13)", "(#27,#13)")))
    assert_extents(mesh, np.divide([length, 20, 10], length))
    assert bool(mesh.warnings) == (length == 60)


@requires_cascadio
@pytest.mark.parametrize(("hidden", "depth"), [("#122", 0.5), ("#303", 0.5), ("#127", 0.75)])
def test_read_step_skips_part_without_visible_body(tmp_path, hidden, depth):
    second_part = """#300=PRODUCT_DEFINITION('second','',#4,#5);
        #301=PRODUCT_DEFINITION_SHAPE('','',#300);
        #302=SHAPE_DEFINITION_REPRESENTATION(#301,#303);
        #303=SHAPE_REPRESENTATION('',(#127),#10);
        #304=ADVANCED_BREP_SHAPE_REPRESENTATION('',(#113),#10);
        #305=SHAPE_REPRESENTATION_RELATIONSHIP('','',#303,#304);"""
    path = write_two_domes(tmp_path, f"{second_part}#200=INVISIBILITY(({hidden}));")
    path.write_text(path.read_text("cp1252").replace(", /* #9 */\n#113", ""), "cp1252")
    assert_extents(read_mesh(path), [1, 1, depth])
