"""Building `Settings` from a preset, a file or an earlier run, and the user's overrides."""

import tomllib
from collections.abc import Iterable, Mapping
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from ssp3d.config.presets import PRESETS, Values
from ssp3d.config.registry import ARCHITECTURES, METHODS, NetworkSettings, get_settings_class
from ssp3d.config.settings import Origin, Settings
from ssp3d.errors import InputError
from ssp3d.migrations import upgrade_run_record
from ssp3d.runtime.io import read_json
from ssp3d.runtime.schema import (
    diff_dicts,
    flatten_dict,
    to_json_value,
    unflatten_dict,
    validate_dataclass,
)

# The groups whose class, and so whose fields, a registry selects.
REGISTRIES = {"network": ARCHITECTURES, "mutual": METHODS}


def preset(source: str | Path | Settings, /, **changes: Any) -> Settings:
    """Build and validate settings.

    Args:
        source: a preset's name, a TOML or JSON file, an earlier run's directory, or settings.
        changes: fields to override. A group's fields go in a dict, as in
            `preset("fast", seed=1, network={"image_size": 96})`.

    Returns:
        Settings for `train` or `fit`. `network` and `mutual` have the fields of the selected
        architecture and method.
    """
    if isinstance(source, Settings):
        origin = _get_current_origin(source)
    elif not isinstance(source, str | Path):
        raise InputError(
            f"preset: got {source!r:.60}; expected a name, a path or Settings. Changes are "
            'keywords, as in preset("fast", seed=1)'
        )
    elif source in PRESETS:
        origin = Origin(str(source), values=PRESETS[str(source)])
    elif Path(source).is_file():
        origin = _read_settings_file(Path(source))
    elif (path := Path(source) / "run.json").is_file():
        values = upgrade_run_record(read_json(path), path)["requested"]
        origin = Origin(values=values | {"devices": 1})
    else:
        raise InputError(
            f"preset: got {str(source)!r}; expected one of {', '.join(PRESETS)}, a settings file "
            "or a run's directory"
        )
    return build_settings(_apply_overrides(origin, changes))


def build_settings(origin: Origin) -> Settings:
    """Validate those of `origin.values` that the selected architecture and method have."""
    content = unflatten_dict(origin.values)
    network, mutual = content.pop("network", {}), content.pop("mutual", {})
    settings = validate_dataclass(Settings, content)
    method_class = get_settings_class(METHODS, settings.method, "method")
    network_class = _get_network_class(network)
    return replace(
        settings,
        network=validate_dataclass(
            network_class, _select_fields(network_class, network), "network."
        ),
        mutual=validate_dataclass(method_class, _select_fields(method_class, mutual), "mutual."),
        origin=origin,
    )


def build_network_settings(content: dict[str, Any], prefix: str) -> NetworkSettings:
    """Validate a saved model's network settings. `prefix` precedes a field's name in errors."""
    return validate_dataclass(_get_network_class(content, prefix), content, prefix)


def replace_values(settings: Settings, values: Values) -> Settings:
    """Replace values without counting them as the user's overrides."""
    return build_settings(replace(settings.origin, values=settings.origin.values | values))


def get_group_classes(group: str) -> list[Any]:
    """Import every registered settings class of `network` or `mutual`."""
    return [get_settings_class(REGISTRIES[group], name, group) for name in REGISTRIES[group]]


def _get_current_origin(settings: Settings) -> Origin:
    """Count what `dataclasses.replace` has changed since `build_settings` as overrides."""
    values = flatten_dict(settings.as_dict())
    changed = diff_dicts(build_settings(settings.origin).as_dict(), values).keys() & values.keys()
    return _apply_overrides(settings.origin, {name: values[name] for name in changed})


def _apply_overrides(origin: Origin, changes: Mapping[str, Any]) -> Origin:
    overrides = flatten_dict(to_json_value(changes))  # run.json stores even the unused ones
    _validate_names(overrides)
    return Origin(origin.preset, origin.overrides.union(overrides), origin.values | overrides)


def _validate_names(overrides: Values) -> None:
    known = flatten_dict(Settings().as_dict()).keys()
    if overrides.keys() <= known:
        return
    names = {
        *known,
        *(
            f"{group}.{field.name}"
            for group in REGISTRIES
            for cls in get_group_classes(group)
            for field in fields(cls)
        ),
    }
    for name in sorted(overrides.keys() - names):
        if _list_members(names, f"{name}."):
            raise InputError(f"{name}: got {overrides[name]!r:.60}; expected a dict of settings")
        group = name.rpartition(".")[0]
        if group in names:
            raise InputError(f"{group}: got a dict; expected one value")
        members = _list_members(names, group and f"{group}.") or _list_members(names, "")
        raise InputError(f"{name}: no such setting; expected one of {', '.join(members)}")


def _list_members(names: Iterable[str], prefix: str) -> list[str]:
    members = (name.removeprefix(prefix) for name in names if name.startswith(prefix))
    return sorted({member.partition(".")[0] for member in members})


def _read_settings_file(path: Path) -> Origin:
    try:
        content = (
            read_json(path)
            if path.suffix == ".json"
            else tomllib.loads(path.read_text("utf-8-sig"))
        )
    except (tomllib.TOMLDecodeError, UnicodeDecodeError, RecursionError) as error:
        raise InputError(f"{path}: not valid TOML ({error})") from error
    name = content.pop("preset", None) if isinstance(content, dict) else None
    if name not in list(PRESETS):
        raise InputError(f"{path}: preset: got {name!r}; expected one of {', '.join(PRESETS)}")
    try:
        origin = Origin(name, values=PRESETS[str(name)])
        return build_settings(_apply_overrides(origin, content)).origin
    except InputError as error:
        raise InputError(f"{path}: {error}") from error


def _get_network_class(content: Mapping[str, Any], prefix: str = "network.") -> Any:
    name = content.get("architecture", NetworkSettings.architecture)
    return get_settings_class(ARCHITECTURES, name, f"{prefix}architecture")


def _select_fields(cls: Any, content: Mapping[str, Any]) -> dict[str, Any]:
    return {field.name: content[field.name] for field in fields(cls) if field.name in content}
