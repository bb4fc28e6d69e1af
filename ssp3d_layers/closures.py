"""Redirects functions in a deep copy: `copy.deepcopy` leaves them bound to the original objects."""

import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from types import CellType, CodeType, FunctionType, MemberDescriptorType, MethodType
from typing import Any

from torch import Tensor, nn

Memo = dict[int, Any]  # as in `copy.deepcopy`: the id of an original to its copy
_MAX_PATH_LENGTH = 8  # attributes; a property may return a new object without end


def rebind_closures(memo: Memo) -> None:
    """Make the functions that the copies in `memo` hold refer to copies, and uncompile them."""
    for key, copied in list(memo.items()):
        container = copied if isinstance(copied, dict | list) else getattr(copied, "__dict__", None)
        if key == id(memo) or not isinstance(container, dict | list):  # id(memo) lists originals
            continue
        entries = enumerate(container) if isinstance(container, list) else container.items()
        for index, value in list(entries):
            is_mutable = isinstance(value, dict | list)  # it has its own entry in memo
            if not is_mutable and (rebound := _rebind_value(value, memo)) is not value:
                container[index] = rebound


class _GlobalsOverlay(dict[str, Any]):
    """Overrides some of a function's globals, and reads the others from the live namespace."""

    def __init__(self, namespace: dict[str, Any]) -> None:
        super().__init__(__name__=namespace.get("__name__"))
        self.namespace = namespace

    def __missing__(self, name: str) -> Any:
        return self.namespace[name]


def _rebind_value(value: Any, memo: Memo) -> Any:
    """Return `value` with copies substituted, or `value` itself if it refers to no original."""
    value = _unwrap_compiled(value)
    if id(value) in memo:
        return memo[id(value)]
    if not _refers_to_original(value, memo, set()):
        return value
    match value:
        case FunctionType():
            return _rebind_function(value, memo)
        case MethodType():
            return MethodType(
                _rebind_value(value.__func__, memo), _rebind_value(value.__self__, memo)
            )
        case partial():
            function, args, keywords = (_rebind_value(part, memo) for part in _get_referents(value))
            return partial(function, *args, **keywords)
        case weakref.ref():
            return weakref.ref(_rebind_value(value(), memo))
        case dict():
            return {key: _rebind_value(item, memo) for key, item in value.items()}
    return type(value)(_rebind_value(item, memo) for item in value)


def _rebind_function(function: FunctionType, memo: Memo) -> FunctionType:
    cells = function.__closure__ or ()
    # The other cells stay shared, so that `nonlocal` assignments remain visible.
    closure = tuple(CellType() if _refers_to_original(c, memo, set()) else c for c in cells)
    namespace, variables = function.__globals__, _get_globals(function)
    names = [name for name in variables if _refers_to_original(variables[name], memo, set())]
    if names:
        namespace = _GlobalsOverlay(namespace)
    # Registered before its cells are filled, in case it is recursive.
    rebound = memo[id(function)] = FunctionType(function.__code__, namespace, closure=closure)
    memo.setdefault(id(memo), []).append(function)
    for cell, original in zip(closure, cells, strict=True):
        if cell is not original:
            cell.cell_contents = _rebind_value(original.cell_contents, memo)
    namespace.update({name: _rebind_value(variables[name], memo) for name in names})
    rebound.__defaults__ = _rebind_value(function.__defaults__, memo)
    rebound.__kwdefaults__ = _rebind_value(function.__kwdefaults__, memo)
    return rebound


def _refers_to_original(value: Any, memo: Memo, visited: set[int]) -> bool:
    if id(value) in memo:
        return True
    if id(value) in visited:
        return False
    visited.add(id(value))
    if isinstance(value, FunctionType):
        _reject_indirect_references(value, memo)
    return any(_refers_to_original(item, memo, visited) for item in _get_referents(value))


def _get_referents(value: Any) -> list[Any]:
    """List what `value` refers to, for the types that `_rebind_value` can rebuild."""
    match value:
        case FunctionType() if (uncompiled := _unwrap_compiled(value)) is not value:
            return [uncompiled]
        case FunctionType():
            variables = [*(value.__closure__ or ()), *_get_globals(value).values()]
            return [*variables, value.__defaults__, value.__kwdefaults__]
        case CellType():
            with suppress(ValueError):  # an unassigned variable
                return [value.cell_contents]
        case MethodType():
            return [value.__func__, value.__self__]
        case partial():
            return [value.func, value.args, value.keywords]
        case weakref.ref():
            return [value()]
        case dict():
            return list(value.values())
    return list(value) if type(value) in (list, tuple) else []


def _reject_indirect_references(function: FunctionType, memo: Memo) -> None:
    """Raise if `function` reads an original through other objects, as in `trainer.state.model`."""
    names = set(_iterate_names(function.__code__))
    keys = {constant for constant in function.__code__.co_consts if isinstance(constant, str)}
    # A path stays empty until it passes an attribute, because `_rebind_value` redirects the rest.
    pending = deque((value, "") for value in _get_referents(function))
    visited = {}  # keeps the results of properties alive, so that their ids are not reused
    while pending:
        value, path = pending.popleft()
        if path and isinstance(memo.get(id(value)), nn.Module | Tensor):
            raise ValueError(
                f"{function.__qualname__} reads the module through {path}, so a copy such as the "
                "teacher would use the original's weights. Refer to the module directly, or use "
                "the hook's module argument."
            )
        if id(value) in memo or (id(value), bool(path)) in visited:
            continue
        visited[id(value), bool(path)] = value
        if path and isinstance(value, dict):
            # Other entries, such as an optimizer group's "params", are assumed to be unused.
            items = [v for k, v in value.items() if k in keys or isinstance(v, nn.Module)]
        elif isinstance(value, list | tuple):
            items = list(value)
        else:
            items = [] if isinstance(value, FunctionType) else _get_referents(value)
        pending.extend((item, path and f"{path}[...]") for item in items)
        if path.count(".") < _MAX_PATH_LENGTH:
            prefix = path or type(value).__name__
            pending.extend((v, f"{prefix}.{k}") for k, v in _get_attributes(value, names).items())


def _get_attributes(owner: Any, names: set[str]) -> dict[str, Any]:
    """Read those of `names` that `owner` has, without triggering lazy imports in `__getattr__`."""
    namespace = getattr(owner, "__dict__", {})
    if isinstance(owner, nn.Module):
        namespace = {**namespace, **owner._modules, **owner._parameters, **owner._buffers}
    attributes = {name: namespace[name] for name in names & namespace.keys()}
    for cls in type(owner).__mro__:
        for name in names & vars(cls).keys():
            if isinstance(vars(cls)[name], property | MemberDescriptorType):
                with suppress(Exception):  # it may be unavailable until training starts
                    attributes[name] = getattr(owner, name)
    return attributes


def _get_globals(function: FunctionType) -> dict[str, Any]:
    variables = {}
    for name in _iterate_names(function.__code__):
        with suppress(KeyError):  # an attribute name or a builtin
            variables[name] = function.__globals__[name]
    return variables


def _iterate_names(code: CodeType) -> Iterator[str]:
    """Yield the global and attribute names in `code` and in its nested functions."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iterate_names(constant)


def _unwrap_compiled(value: Any) -> Any:
    """Return the callable inside `torch.compile(callable)`, and any other value unchanged."""
    while (
        isinstance(value, FunctionType)
        and str(value.__globals__.get("__name__")).startswith("torch._dynamo.")
        and "__wrapped__" in vars(value)
    ):
        value = vars(value)["__wrapped__"]
    return value
