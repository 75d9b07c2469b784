"""Digests of a callable's source, by which a resumed run sees that it was edited."""

import contextlib
import functools
import hashlib
import inspect
import sys
import textwrap
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, FunctionType

from quartet.caller.objects import name_of

_INSTALLED = {"site-packages", "dist-packages"}


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def _bytecode(value: object) -> object:
    if isinstance(value, CodeType):
        return value.co_code, value.co_names, list(map(_bytecode, value.co_consts))
    # A set's order differs from one process to the next.
    return sorted(map(repr, value)) if isinstance(value, frozenset) else value


def _text(function: FunctionType) -> str:
    """A lambda's source would be its whole line, and `exec` or a prompt may leave none."""
    try:
        if function.__name__ != "<lambda>":
            return textwrap.dedent(inspect.getsource(function.__code__))
    except OSError:
        pass
    return repr(_bytecode(function.__code__))


def _functions_of(value: object) -> list[object]:
    """Returns what a partial, a method, a wrapper, a class or its instance would call."""
    if isinstance(value, functools.partial):
        return [value.func, *value.args, *value.keywords.values()]
    if inspect.ismethod(value):
        return [value.__func__, type(value.__self__)]
    if isinstance(value, type):
        return [*vars(value).values(), *value.__bases__]
    if isinstance(value, staticmethod | classmethod):
        return [value.__func__]
    return [inspect.getattr_static(value, "__wrapped__", None), type(value)]


def source_digests(root: object) -> dict[str, str]:
    """Covers the callable, the user's functions that it names or has captured, and the numbers
    and texts that a partial binds.

    Other captured values and globals are left out, since they may change as the run goes on.
    """
    texts: dict[str, set[str]] = {}
    seen, pending = dict[int, object](), [root]
    while pending:
        if id(value := pending.pop()) in seen:
            continue
        seen[id(value)] = value
        if isinstance(value, functools.partial):
            bound = [*enumerate(value.args), *value.keywords.items()]
            constants = [pair for pair in bound if isinstance(pair[1], str | int | float | None)]
            texts.setdefault(f"what is bound to {name_of(value)}", set()).add(repr(constants))
        if not isinstance(value, FunctionType):
            pending += filter(callable, _functions_of(value))
            continue
        module, code = str(value.__globals__.get("__name__")), value.__code__
        is_standard = module.partition(".")[0] in sys.stdlib_module_names
        is_users = not is_standard and _INSTALLED.isdisjoint(Path(code.co_filename).parts)
        if is_users:
            texts.setdefault(f"the function {value.__name__}", set()).add(_text(value))
            named = [value.__globals__.get(name) for name in _names(code)]
            modules = [module for module in named if inspect.ismodule(module)]
            named += [vars(module).get(name) for module in modules for name in _names(code)]
            pending += filter(callable, named)
        for cell in value.__closure__ or ():
            with contextlib.suppress(ValueError):
                pending += filter(callable, [cell.cell_contents])
    return {
        name: hashlib.sha256(repr(sorted(texts[name])).encode()).hexdigest()
        for name in sorted(texts)
    }
