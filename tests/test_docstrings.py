"""The recipe's public names document their arguments, results and tensor shapes."""

import inspect
import re
from pathlib import Path

import pytest

import ssp3d
from ssp3d.geometry import export, mesh_files, operations

DOCS = "".join(path.read_text("utf-8") for path in Path(__file__).parents[1].glob("docs/*.md"))
# Its fields have docstrings of their own, which are the command's help.
DOCUMENTED_BY_FIELD = {ssp3d.Settings}
# Those that a subclass inherits from `nn.Module.__init__`.
VARIADIC_PARAMETERS = {
    (inspect.Parameter.VAR_POSITIONAL, "args"),
    (inspect.Parameter.VAR_KEYWORD, "kwargs"),
}


def list_public_callables():
    """Return the exported names, their public methods, and the geometry functions in the docs."""
    members = [getattr(ssp3d, name) for name in ssp3d.__all__]
    members += [
        member
        for module in (export, mesh_files, operations)
        for name, member in inspect.getmembers(module, inspect.isfunction)
        if member.__module__ == module.__name__ and re.search(rf"\b{name}[(`]", DOCS)
    ]
    methods = [
        getattr(cls, name)
        for cls in filter(inspect.isclass, members)
        for name in vars(cls)
        if (name == "__call__" or not name.startswith("_"))
        and inspect.isroutine(getattr(cls, name))
    ]
    exceptions = {ssp3d.InputError, ssp3d.TrainingError}
    return list(dict.fromkeys(x for x in members + methods if x not in exceptions))


@pytest.mark.parametrize("member", list_public_callables(), ids=lambda member: member.__qualname__)
def test_docstring_covers_signature(member):
    docstring, signature = member.__doc__, inspect.signature(member)
    assert docstring
    names = [
        name
        for name, parameter in signature.parameters.items()
        if name != "self" and (parameter.kind, name) not in VARIADIC_PARAMETERS
    ]
    if names and member not in DOCUMENTED_BY_FIELD:
        section = re.split(r"Args:|Attributes:", docstring, maxsplit=1)[1:]
        assert section, "no Args: section"
        assert [name for name in names if not re.search(rf"\b{name}\b", section[0])] == []
    if inspect.isroutine(member) and signature.return_annotation not in (None, "None"):
        assert "Returns:" in docstring
    if re.search(r"\bTensor\b", str(signature)):
        assert re.search(r"`\((\w+|\.\.\.),|[Ss]calar|as (for|in) `", docstring), "no tensor shape"
