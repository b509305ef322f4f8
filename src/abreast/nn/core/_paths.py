"""Giving each layer its path. Paths are the file format, so these rules are fixed."""

import dataclasses

from abreast.nn.core._settings import LayerSettings


def join(parent: str, child: str) -> str:
    return f"{parent}/{child}" if parent else child


def is_under(path: str, parent: str) -> bool:
    return not parent or path == parent or path.startswith(parent + "/")


class Paths:
    """The path of each layer object. One that is met again keeps its first, and so its weights."""

    def __init__(self, known: dict[int, tuple[LayerSettings, str]] | None = None) -> None:
        self._known = dict(known or {})  # holds the layers, so that their ids are not reused

    def copy(self) -> "Paths":
        return Paths(self._known)

    def get(self, layer: LayerSettings) -> str | None:
        return self._known.get(id(layer), (None, None))[1]

    def place(self, layer: LayerSettings, path: str) -> str:
        """The layer's path, after giving `path` to it, and paths to its sublayers, if it is new."""
        if id(layer) in self._known:
            return self._known[id(layer)][1]
        self._known[id(layer)] = layer, path
        if not layer.has_members:
            owners: dict[str, LayerSettings] = {}
            for name, child in layer._children:
                if owners.setdefault(name, child) is not child:
                    raise ValueError(_taken(join(path, name)))
                self.place(child, join(path, name))
        return path


@dataclasses.dataclass
class InlineNames:
    """The names of the layers that one call of a layer has run without holding them in a field."""

    names: dict[int, tuple[LayerSettings, str]] = dataclasses.field(default_factory=dict)
    counts: dict[str, int] = dataclasses.field(default_factory=dict)

    def copy(self) -> "InlineNames":
        return InlineNames(dict(self.names), dict(self.counts))

    def update(self, other: "InlineNames") -> None:
        self.names.update(other.names)
        self.counts.update(other.counts)

    def name(self, layer: LayerSettings, parent: LayerSettings) -> str:
        # A layer that has a path already is counted too, so a second trace counts as the first did.
        if id(layer) not in self.names:
            name = layer.name if layer._names_its_path else None
            if name is None:
                cls = type(layer).__name__
                self.counts[cls] = self.counts.get(cls, 0) + 1
                name = f"{cls}_{self.counts[cls] - 1}"
            if f"/{name}" in self.counts or any(name == own for own, _ in parent._children):
                raise ValueError(_taken(name))
            self.counts[f"/{name}"] = 1
            self.names[id(layer)] = layer, name
        return self.names[id(layer)][1]


def _taken(path: str) -> str:
    return (
        f"Two different layers have the path {path!r}. Give them different names; or, to share "
        "weights, use one layer object twice."
    )
