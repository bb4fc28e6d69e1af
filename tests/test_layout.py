"""The order in which packages may import each other."""

import ast
import graphlib
from pathlib import Path

import ssp3d
import ssp3d_layers

ROOT = Path(__file__).parents[1]
LAYERS, RECIPE = ROOT / "ssp3d_layers", ROOT / "integrations" / "ssp3d"
MODULES = {
    ".".join(path.relative_to(package.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for package in (LAYERS, RECIPE)
    for path in package.rglob("*.py")
}
# Each imports only from those before it.
RECIPE_ORDER = [
    "errors",
    "runtime",
    "migrations",
    "config",
    "geometry",
    "rendering",
    "images",
    "synthesis",
    "data",
    "preparation",
    "models",
    "methods",
    "inference",
    "evaluation",
    "training",
    "paper",
    "kaolin",
    "lightning",
    "cli",
    "__main__",
]


def list_imported_names(module):
    """Yield each dotted name that the module imports, anywhere in it."""
    for node in ast.walk(ast.parse(MODULES[module].read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{module} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


IMPORTED_NAMES = {module: set(list_imported_names(module)) for module in MODULES}
DEPENDENCIES = {
    module: {name if name in MODULES else name.rpartition(".")[0] for name in names}
    & MODULES.keys()
    for module, names in IMPORTED_NAMES.items()
}


def find_importers(name):
    """Return the modules that import `name`, or something in it."""
    return {
        module
        for module, names in IMPORTED_NAMES.items()
        if any(f"{imported}.".startswith(f"{name}.") for imported in names)
    }


def get_rank(module):
    if module.startswith("ssp3d_layers"):
        return -1
    # The package itself exports from all but the adapters and the command line.
    return RECIPE_ORDER.index("paper" if module == "ssp3d" else module.split(".")[1])


def test_packages_import_only_from_earlier_packages():
    pairs = [(module, other) for module in MODULES for other in DEPENDENCIES[module]]
    assert [(module, other) for module, other in pairs if get_rank(other) > get_rank(module)] == []


def test_imports_have_no_cycle():
    assert set(graphlib.TopologicalSorter(DEPENDENCIES).static_order()) == MODULES.keys()


def test_nothing_imports_framework_adapters():
    assert not find_importers("ssp3d.kaolin") | find_importers("ssp3d.lightning")


def test_boxed_network_does_not_import_lifting_network():
    assert not [name for name in find_importers("ssp3d.models.lifting") if ".boxed" in name]


def test_only_plan_changes_settings_and_nothing_below_it_takes_them():
    assert find_importers("ssp3d.config.loader.replace_values") == {"ssp3d.training.plan"}
    entry_points = {f"ssp3d.training.{name}" for name in ("plan", "job", "train", "fit")}
    importers = find_importers("ssp3d.config.settings.Settings") - entry_points
    assert {
        name
        for name in importers
        if get_rank("ssp3d.config") < get_rank(name) < get_rank("ssp3d.paper")
    } == set()


def test_recipe_uses_only_public_names_of_layers():
    recipe = [names for module, names in IMPORTED_NAMES.items() if get_rank(module) >= 0]
    used = {name for names in recipe for name in names if "ssp3d_layers" in name}
    assert used and used <= {f"ssp3d_layers.{name}" for name in ssp3d_layers.__all__}


def test_every_public_name_of_recipe_loads():
    assert [getattr(ssp3d, name).__name__ for name in ssp3d.__all__] == ssp3d.__all__
