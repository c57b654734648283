"""An import hook that applies the table in `moved.py`.

An old module has no file: it is a view of the modules that now hold its names. A class gets the old names of its
members, and a function those of its keywords, when its own module is imported.
"""

import functools
import importlib
import inspect
import operator
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import CodeType, ModuleType
from typing import Any

from .moved import MOVED

PREFIX = "pipetune."

_names: defaultdict[str, dict[str, str]] = defaultdict(dict)  # by old module
_members: defaultdict[str, list[tuple[str, str, str]]] = defaultdict(list)  # by today's module
_keywords: defaultdict[str, dict[str, dict[str, str]]] = defaultdict(dict)  # by today's module and callable
_decorators: defaultdict[str, dict[str, str]] = defaultdict(dict)  # likewise
_unpatched: dict[tuple[ModuleType, str], Any] = {}


def install() -> None:
    for old, new in MOVED.items():
        module, _, path = old.partition(":")
        if path.endswith("(...)"):
            _decorators[module][path.removesuffix("(...)")] = new
        elif call := re.fullmatch(r"(.+)\((.+)\)", path):
            _keywords[module][call[1]] = dict(zip(call[2].split(", "), new.split(", "), strict=True))
        elif "." in path:
            owner, member = path.split(".")
            _members[module].append((owner, member, new))
        elif path:
            _names[module][path] = new
    sys.meta_path.insert(0, _Finder())


def _load(target: str) -> Any:
    module, name = target.split(":")
    return getattr(importlib.import_module(PREFIX + module), name)


class _Finder:
    def find_spec(self, fullname: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        name = fullname.removeprefix(PREFIX)
        if name == fullname or not any(name in table for table in (MOVED, _names, _members, _keywords, _decorators)):
            return None
        spec = PathFinder.find_spec(fullname, path)
        if spec is None or spec.origin is None:  # a folder that an upgrade has left behind has no origin
            return ModuleSpec(fullname, _GoneLoader())  # type: ignore[arg-type]
        spec.loader = _PresentLoader(fullname, spec.origin)
        return spec


class _OldModule(ModuleType):
    """Reads and writes of an old name go to its new home. A package that has the old module's name is one of these."""

    def _home(self, name: str) -> tuple[ModuleType, str] | None:
        own = self.__name__.removeprefix(PREFIX)
        module, _, new = _names.get(own, {}).get(name, name).rpartition(":")
        if name.startswith("__") or not (module or own in MOVED or new != name):
            return None
        return importlib.import_module(PREFIX + (module or MOVED.get(own, own))), new

    def __getattr__(self, name: str) -> Any:
        if name == "__all__":
            return [each for each in dir(self) if not each.startswith("_")]
        # `from package import module` asks for the attribute first, and must not load the old module's code for it.
        if not self._has_submodule(name) and (home := self._home(name)) and hasattr(*home):
            return getattr(*home)
        raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        if not self._has_submodule(name) and (home := self._home(name)):
            if hasattr(*home):
                _unpatched.setdefault(home, getattr(*home))
            setattr(*home, value)
        else:
            super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        # A patcher does not find the name in this module's `__dict__`, and so undoes its patch by deleting it.
        if (home := self._home(name)) in _unpatched:
            setattr(*home, _unpatched.pop(home))
        elif home:
            delattr(*home)
        else:
            super().__delattr__(name)

    def __dir__(self) -> list[str]:
        own = self.__name__.removeprefix(PREFIX)
        moved = vars(importlib.import_module(PREFIX + MOVED[own])) if own in MOVED else ()
        return sorted({*vars(self), *moved, *_names.get(own, ())})

    def _has_submodule(self, name: str) -> bool:
        return PathFinder.find_spec(name, vars(self).get("__path__", [])) is not None


class _GoneLoader:
    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _OldModule(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        """There is nothing to run."""

    def get_code(self, fullname: str) -> CodeType:
        """`python -m` runs this for an old module."""
        new = PREFIX + MOVED[fullname.removeprefix(PREFIX)]
        return compile(
            f"import runpy; runpy.run_module({new!r}, run_name='__main__', alter_sys=True)", fullname, "exec"
        )


class _PresentLoader(SourceFileLoader):
    def create_module(self, spec: ModuleSpec) -> ModuleType | None:
        name = spec.name.removeprefix(PREFIX)
        return _OldModule(spec.name) if name in MOVED or name in _names else None

    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        name = module.__name__.removeprefix(PREFIX)
        for path, keywords in _keywords.get(name, {}).items():
            _decorate(module, path, functools.partial(_with_old_keywords, keywords=keywords))
            if hasattr(getattr(module, path, None), "_fields"):  # a named tuple's fields are keywords there too
                _decorate(module, f"{path}._replace", functools.partial(_with_old_keywords, keywords=keywords))
        for path, decorator in _decorators.get(name, {}).items():
            _decorate(module, path, _load(decorator))
        for owner, old, new in _members.get(name, ()):
            setattr(getattr(module, owner), old, _OldMember(new))


class _OldMember:
    """A member's old name. `target` is a dotted path from the instance, or a function or property in an adapter."""

    def __init__(self, target: str) -> None:
        self._target = target

    def __get__(self, instance: Any, owner: type) -> Any:
        if ":" in self._target:
            return _load(self._target).__get__(instance, owner)
        if instance is None:
            return getattr(owner, self._target, self)
        return operator.attrgetter(self._target)(instance)

    def __set__(self, instance: Any, value: Any) -> None:
        if ":" in self._target:
            _load(self._target).__set__(instance, value)
        else:
            path, _, name = self._target.rpartition(".")
            setattr(operator.attrgetter(path)(instance) if path else instance, name, value)


def _decorate(module: ModuleType, path: str, decorator: Callable[..., Any]) -> None:
    """Replaces a function, a method or a class's constructor by its decorated self."""
    owner_name, _, name = path.rpartition(".")
    owner = getattr(module, owner_name) if owner_name else module
    if inspect.isclass(getattr(owner, name)):
        owner = getattr(owner, name)
        name = "__new__" if issubclass(owner, tuple) else "__init__"
    found = inspect.getattr_static(owner, name)
    if isinstance(found, staticmethod | classmethod):
        setattr(owner, name, type(found)(decorator(found.__func__)))
    else:
        setattr(owner, name, decorator(found))


def _with_old_keywords(function: Callable[..., Any], keywords: dict[str, str]) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(*arguments: Any, **given: Any) -> Any:
        if given:
            for old in keywords.keys() & given.keys():
                given[keywords[old]] = given.pop(old)  # it wins over the field that `dataclasses.replace` passes on
        return function(*arguments, **given)

    signature, old_names = inspect.signature(function), {new: old for old, new in keywords.items()}
    parameters = [each.replace(name=old_names.get(each.name, each.name)) for each in signature.parameters.values()]
    vars(call)["__signature__"] = signature.replace(parameters=parameters)
    return call
