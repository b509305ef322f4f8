"""A layer as a value: its fields, the layers it holds, and when two are equal."""

import dataclasses
import functools
import inspect
import itertools
import sys
from collections.abc import Callable, Hashable, Iterator
from typing import TYPE_CHECKING, Any, ClassVar, dataclass_transform

import jax

from abreast.programs import is_library_code
from abreast.trees import leaves_nothing_out, named_globals, static_key

_serials = itertools.count()


def next_serial() -> int:
    """Layers are numbered as they are made, which tells an inline layer from an older one."""
    return next(_serials)


class _Key:
    """A large tuple that is hashed once."""

    __slots__ = ("hash", "parts")

    def __init__(self, *parts: Hashable) -> None:
        self.parts, self.hash = parts, hash(parts)

    def __hash__(self) -> int:
        return self.hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Key) and self.parts == other.parts


class _Freezing(type):
    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        layer = super().__call__(*args, **kwargs)
        fields = dict(vars(layer))
        caller: Any = sys._getframe(1)
        while caller.f_back and _is_library(caller.f_globals.get("__name__", "")):
            caller = caller.f_back
        layer.__setstate__((fields, (caller.f_code.co_filename, caller.f_lineno)))
        if layer.name is not None and layer._names_its_path:
            check_name("name", layer.name)
        return layer


def _is_library(module: str) -> bool:
    return module.startswith(("abreast.nn", "abreast.models")) or module == "dataclasses"


def check_name(argument: str, name: object) -> None:
    if not isinstance(name, str) or not name or "/" in name:
        raise ValueError(f"`{argument}` must be a string with no '/' in it, not {name!r}.")


@dataclass_transform(eq_default=False, field_specifiers=(dataclasses.field,))
@dataclasses.dataclass(eq=False, repr=False)
class LayerSettings(metaclass=_Freezing):
    """The part of `Layer` that knows nothing about running."""

    name: str | None = dataclasses.field(default=None, kw_only=True)

    _names_its_path: ClassVar[bool] = True
    # Set this in a layer that uses `Scope.run_member`. Its sublayers are then members,
    # whose paths and ties are apart from everything outside.
    has_members: ClassVar[bool] = False
    # The field whose items take their bare index as their path.
    _listed_field: ClassVar[str | None] = None

    if TYPE_CHECKING:  # set on freezing; annotations would make them fields

        @property
        def _fields(self) -> dict[str, object]: ...
        @property
        def _site(self) -> tuple[str, int]: ...
        @property
        def _serial(self) -> int: ...

    def __init_subclass__(cls) -> None:
        generate = "__init__" not in vars(cls) and bool(inspect.get_annotations(cls))
        dataclasses.dataclass(cls, init=generate, eq=False, repr=False)

    def __getstate__(self) -> tuple[dict[str, object], tuple[str, int]]:
        # A default initializer is a closure, which pickle refuses.
        fields = dict(self._fields)
        for field in dataclasses.fields(self):
            if callable(field.default) and fields.get(field.name) is field.default:
                fields[field.name] = _Default()
        return fields, self._site

    def __setstate__(self, state: tuple[dict[str, object], tuple[str, int]]) -> None:
        defaults = {field.name: field.default for field in dataclasses.fields(self)}
        # The first releases stored the class itself.
        fields = {
            name: defaults[name] if value is _Default or type(value) is _Default else value
            for name, value in state[0].items()
        }
        vars(self).update(fields, _fields=fields, _site=state[1], _serial=next_serial())

    def __setattr__(self, name: str, value: object) -> None:
        if "_fields" in vars(self):
            raise dataclasses.FrozenInstanceError(
                f"A layer cannot change, so {type(self).__name__}.{name} cannot be set. Keep what "
                "varies in scope.state, or make a new layer."
            )
        super().__setattr__(name, value)

    def __hash__(self) -> int:
        return hash((self.name, self._key))

    @leaves_nothing_out
    def __eq__(self, other: object) -> bool:
        if self is other:
            return True
        return isinstance(other, LayerSettings) and (self.name, self._key) == (
            other.name,
            other._key,
        )

    def __repr__(self) -> str:
        children = [f"{path}: {child!r}" for path, child in self._children]
        body = "".join(f"\n  {line}" for child in children for line in child.splitlines())
        return self._title + body

    @property
    def _title(self) -> str:
        """The class and the settings that differ from its defaults."""
        declared = {field.name: field.default for field in dataclasses.fields(self)}
        settings = [
            f"{name}={getattr(value, '__name__', None) or repr(value)}"
            for name, value in sorted(self._fields.items(), key=lambda item: item[0] == "name")
            if name in declared
            and static_key(value) != static_key(declared[name])
            and not any(_layers_in(name, value))
            and name != self._listed_field
        ]
        return f"{type(self).__name__}({', '.join(settings)})"

    @functools.cached_property
    def _children(self) -> tuple[tuple[str, "LayerSettings"], ...]:
        """The layers in its fields, each with the path that it takes here."""
        return tuple(
            (layer.name if layer.name and layer._names_its_path else path, layer)
            for field, value in self._fields.items()
            if isinstance(value, _HOLDERS)
            for path, layer in _layers_in("" if field == self._listed_field else field, value)
        )

    @functools.cached_property
    def _child_ids(self) -> frozenset[int]:
        return frozenset(id(child) for _, child in self._children)

    @functools.cached_property
    def _contents(self) -> tuple[_Key, list["LayerSettings"]]:
        """Its settings with a blank for each layer in them, closures included, and those layers."""
        held: list[LayerSettings] = []

        def blank_layers(value: object) -> Hashable:
            if isinstance(value, LayerSettings):
                held.append(value)
                return "layer"
            if inspect.isfunction(value):
                named = named_globals(value)
                held.extend(layer for layer in named if isinstance(layer, LayerSettings))
            return None

        cls: type = type(self)
        defaults = _default_functions(cls)
        settings = [
            (name, type(value), value)
            if type(value) in _PLAIN
            else (name, defaults.get(id(value)) or _setting_key(value, blank_layers))
            for name, value in self._fields.items()
            # An older pickle lacks the settings that were added since, whose default is None.
            if name != "name" and not (value is None and getattr(cls, name, False) is None)
        ]
        return _Key(cls, *settings), held

    @functools.cached_property
    def _family(self) -> list["LayerSettings"]:
        """Itself and every layer that it holds at any depth, once each."""
        family, seen = [self], {id(self)}
        for layer in family:
            for held in layer._contents[1]:
                if id(held) not in seen:
                    seen.add(id(held))
                    family.append(held)
        return family

    @property
    def _is_closed(self) -> bool:
        """Whether no code of the user's runs in it, which could read something that changes."""

        def settings(layer: LayerSettings) -> list[object]:
            # Any other node may hold code in its class or its static data.
            leaves = jax.tree.leaves(layer._fields, lambda x: type(x) not in (tuple, list, dict))
            return [type(layer), *(x for x in leaves if not isinstance(x, LayerSettings))]

        return all(is_library_code(settings(layer)) for layer in self._family)

    @functools.cached_property
    def _key(self) -> _Key:
        """All but its own name. Held layers appear by number, which records the ties."""
        numbers = {id(layer): i for i, layer in enumerate(self._family)}
        return _Key(
            *(
                (layer._contents[0], *((numbers[id(x)], x.name) for x in layer._contents[1]))
                for layer in self._family
            )
        )


class _Default:
    """Stands in a pickle for the default of a setting."""


_HOLDERS = LayerSettings, tuple, list, dict
_PLAIN = frozenset({type(None), bool, int, str})


def _setting_key(value: object, special: Callable[[object], Hashable] | None = None) -> Hashable:
    key = static_key(value, special)
    return _Key(key) if callable(value) else key


@functools.lru_cache(maxsize=1024)
def _default_functions(cls: type["LayerSettings"]) -> dict[int, Hashable]:
    """The keys of default initializers, which a deep model would otherwise work out many times."""
    defaults = (field.default for field in dataclasses.fields(cls))
    is_ours = _is_library(cls.__module__)
    return {id(f): _setting_key(f) for f in defaults if is_ours and callable(f)}


def _layers_in(path: str, value: object) -> Iterator[tuple[str, LayerSettings]]:
    if isinstance(value, LayerSettings):
        yield path, value
    elif isinstance(value, tuple | list | dict):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _layers_in(f"{path}/{key}" if path else str(key), item)
