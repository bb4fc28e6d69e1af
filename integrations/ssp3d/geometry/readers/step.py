"""The STEP reader, which tessellates with Open CASCADE."""

import re
from collections import defaultdict

from ssp3d.geometry.readers.assets import Assets
from ssp3d.geometry.readers.gltf import read_gltf
from ssp3d.geometry.readers.parts import FormatError, Part

_LINEAR_DEFLECTION = 0.002  # relative to an edge's length, so that units do not matter
_ANGULAR_DEFLECTION = 0.3  # radians between adjacent triangles

_HIDDEN_INSTANCE_NAME = "ssp3d hidden instance"
_STRING_OR_COMMENT = rb"'[^']*'|/\*.*?\*/"
# Also matches the strings and comments between entities, which could look like entities.
_ENTITY = re.compile(
    rb"%b|#(\d+)\s*=((?:[^;'/]+|%b|/)*+);" % (_STRING_OR_COMMENT, _STRING_OR_COMMENT), re.DOTALL
)
# The first list of references in these entities holds their bodies or shells.
_CONTAINER_TYPES = (b"SHAPE_REPRESENTATION", b"SURFACE_MODEL")
_REFERENCE_LIST = re.compile(rb"\((?:\s*#\d+\s*,?)+\)")
_PLACEMENT_TYPE = b"AXIS2_PLACEMENT_3D"
_INSTANCE_TYPE = b"NEXT_ASSEMBLY_USAGE_OCCURRENCE"


class _Entities:
    """The entities of a STEP file by number, without their strings and comments."""

    def __init__(self, data: bytes) -> None:
        self._bodies = {
            int(match[1]): re.sub(rb"(?s)%b|\s" % _STRING_OR_COMMENT, b"", match[2]).upper()
            for match in _ENTITY.finditer(data)
            if match[1]
        }
        self._numbers_by_type = defaultdict(list)
        for number in self._bodies:
            self._numbers_by_type[self.get_type(number)].append(number)

    def get_type(self, number: int) -> bytes:
        """Return the type's name, which is empty for a complex entity."""
        return self._bodies[number].partition(b"(")[0]

    def get_references(self, number: int) -> list[int]:
        return _parse_references(self._bodies[number])

    def get_lists(self, number: int) -> list[list[int]]:
        """Return the attributes that are non-empty lists of references."""
        attributes = self._bodies[number].partition(b"(")[2]
        return [_parse_references(text) for text in _REFERENCE_LIST.findall(attributes)]

    def find_all(self, type_name: bytes) -> list[int]:
        return self._numbers_by_type[type_name]


def read_step(data: bytes, assets: Assets) -> list[Part]:
    """Read the visible bodies, or all bodies if the file hides every one."""
    _check_completeness(data)
    if has_hidden_items := re.search(rb"(?i)INVISIBILITY", data):
        glb = _tessellate_to_glb(_remove_hidden_items(data, assets))
        if glb and (parts := read_gltf(glb, assets, _HIDDEN_INSTANCE_NAME)):
            return parts
    if not (glb := _tessellate_to_glb(data)):
        raise FormatError("is not a valid STEP file, or holds no solid or surface")
    if has_hidden_items:
        assets.warnings.append("marks every body as hidden, so all of them are read")
    return read_gltf(glb, assets)


def _tessellate_to_glb(data: bytes) -> bytes:
    try:
        import cascadio
    except ImportError as error:
        raise FormatError("reading STEP needs cascadio; install the extra `formats`") from error
    return cascadio.load(
        data,
        tol_linear=_LINEAR_DEFLECTION,
        tol_angular=_ANGULAR_DEFLECTION,
        tol_relative=True,
        use_parallel=False,
    )


def _remove_hidden_items(data: bytes, assets: Assets) -> bytes:
    """Unlist hidden bodies and rename hidden instances, since cascadio ignores visibility.

    An instance cannot be deleted: its product would become a root, and appear at the origin.
    """
    entities = _Entities(data)
    hidden = _find_hidden_items(entities, assets)

    def rewrite_entity(match: re.Match[bytes]) -> bytes:
        if not match[1]:
            return match[0]
        number = int(match[1])
        type_name = entities.get_type(number)
        if type_name == _INSTANCE_TYPE and number in hidden:
            assembly, part = entities.get_references(number)[:2]
            name = _HIDDEN_INSTANCE_NAME.encode()
            attributes = b"'%d','%b','%b',#%d,#%d,$" % (number, name, name, assembly, part)
        elif type_name.endswith(_CONTAINER_TYPES) and (lists := entities.get_lists(number)):
            items, context = lists[0], entities.get_references(number)[len(lists[0]) :]
            visible = [
                item
                for item in items  # a placement has no surface, but may position an instance
                if hidden.isdisjoint((item, number)) or entities.get_type(item) == _PLACEMENT_TYPE
            ]
            if visible == items:
                return match[0]
            item_list = b",".join(b"#%d" % item for item in visible)
            attributes = b"'',(%b)%b" % (item_list, b"".join(b",#%d" % n for n in context))
        else:
            return match[0]
        return b"#%d=%b(%b);" % (number, type_name, attributes)

    return _ENTITY.sub(rewrite_entity, data)


def _find_hidden_items(entities: _Entities, assets: Assets) -> set[int]:
    """Return what `INVISIBILITY` names: directly, through a layer or through a styled item."""
    hidden = {
        n for owner in entities.find_all(b"INVISIBILITY") for n in entities.get_references(owner)
    }
    on_hidden_layer: set[int] = set()
    on_visible_layer: set[int] = set()
    for layer in entities.find_all(b"PRESENTATION_LAYER_ASSIGNMENT"):
        members = on_hidden_layer if layer in hidden else on_visible_layer
        members.update(entities.get_references(layer))
    hidden |= on_hidden_layer - on_visible_layer

    # An instance's style refers to it through a representation or a representation relationship.
    instances = {}
    for type_name, context_index, shape_index in (
        (b"SHAPE_DEFINITION_REPRESENTATION", 1, 0),
        (b"CONTEXT_DEPENDENT_SHAPE_REPRESENTATION", 0, 1),
    ):
        for references in map(entities.get_references, entities.find_all(type_name)):
            for definition in entities.get_references(references[shape_index]):
                if entities.get_type(definition) == _INSTANCE_TYPE:
                    instances[references[context_index]] = instances[definition] = definition

    for number in [n for n in hidden if entities.get_type(n).endswith(b"STYLED_ITEM")]:
        if not (contexts := _get_style_contexts(number, entities)):
            references = entities.get_references(number)
            is_overriding = entities.get_type(number) == b"OVER_RIDING_STYLED_ITEM"
            hidden.add(references[-2 if is_overriding else -1])
        elif len(contexts) == 1 and contexts[0] in instances:
            hidden.add(instances[contexts[0]])
        else:
            assets.warnings.append(
                f"#{number} hides an item in only one context, such as one copy of a subassembly; "
                "the item is read, so delete it before exporting"
            )
    # A part's representation may hold only a placement, and be related to those of its bodies.
    for relationship in entities.find_all(b"SHAPE_REPRESENTATION_RELATIONSHIP"):
        related = entities.get_references(relationship)
        if any(n in hidden and entities.get_type(n) == b"SHAPE_REPRESENTATION" for n in related):
            hidden.update(related)
    return hidden


def _get_style_contexts(styled_item: int, entities: _Entities) -> list[int]:
    """Return the contexts to which a styled item is restricted; none if it applies everywhere."""
    if entities.get_type(styled_item).startswith(b"CONTEXT_DEPENDENT"):
        return entities.get_lists(styled_item)[-1]
    return [
        entities.get_references(style)[-1]
        for style in entities.get_references(styled_item)
        if entities.get_type(style) == b"PRESENTATION_STYLE_BY_CONTEXT"
    ]


def _parse_references(text: bytes) -> list[int]:
    return list(map(int, re.findall(rb"#(\d+)", text)))


def _check_completeness(data: bytes) -> None:
    """Reject a file with missing entities, which Open CASCADE would silently omit."""
    if b"END-ISO-10303-21" not in data:
        raise FormatError("truncated or not a STEP file: it lacks END-ISO-10303-21")
    if external_file := re.search(rb"(?i)DOCUMENT_FILE\s*\(\s*'([^']*\.ste?p)'", data):
        raise FormatError(
            f"is an assembly whose parts are in other files, such as "
            f"{external_file[1].decode(errors='replace')}; export it as one file"
        )
    entities = re.sub(_STRING_OR_COMMENT, b"", data, flags=re.DOTALL)
    if missing := set(re.findall(rb"#(\d+)", entities)) - set(re.findall(rb"#(\d+)\s*=", entities)):
        raise FormatError(f"corrupt: refers to entity #{min(map(int, missing))}, which is missing")
