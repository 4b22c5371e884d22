"""Creates a user's plugin from its options, and digests everything that its results depend on."""

import inspect
import os
from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass, is_dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any, Generic, TypeVar

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from embedding_assets.core.digests import digest_file, digest_of
from embedding_assets.core.errors import PipelineError, unknown
from embedding_assets.core.options import invalid, locate
from embedding_assets.plugins._code import import_class
from embedding_assets.store.status import Status

P = TypeVar("P", bound=BaseModel)


@dataclass(frozen=True)
class Instance(Generic[P]):
    """A user's plugin object, with its kind, its code's digest and the pipeline file's folder."""

    kind: str
    plugin: P
    code: str
    """The digest of the plugin's source code."""
    base: Path

    def digest(self) -> str:
        """Return a digest of the plugin's code, its options, and the files that they name."""
        return digest_of(self.code, self._content(self.plugin))

    def _content(self, value: Any) -> object:
        if isinstance(value, BaseModel):
            value = _options(value)
        elif is_dataclass(value) and not isinstance(value, type):
            value = asdict(value)
        if isinstance(value, Mapping):  # As pairs, because a plugin may follow their order.
            return [(self._content(key), self._content(inner)) for key, inner in value.items()]
        if isinstance(value, set | frozenset):
            return sorted(digest_of(self._content(inner)) for inner in value)
        if isinstance(value, list | tuple):
            return [self._content(inner) for inner in value]
        if isinstance(value, Path):
            return self._files_at(value)
        if isinstance(value, str) and os.path.isfile(file := os.path.join(self.base, value)):
            return value, _digest(Path(file))  # Probably a `Path` that was declared as text.
        return repr(value) if isinstance(value, float) else to_jsonable_python(value)

    def _files_at(self, path: Path) -> object:
        if path.is_file():
            return _digest(path)
        if not path.is_dir():
            raise PipelineError(
                f"An option of {self.kind} names {path}, which does not exist. Correct it; a path "
                "is relative to the pipeline file."
            )
        found = {}
        for parent, folders, names in os.walk(path, followlinks=True):
            folders[:] = [name for name in folders if name[0] != "." and name != "__pycache__"]
            for file in (Path(parent, name) for name in names if name[0] != "."):
                found[file.relative_to(path).as_posix()] = _digest(file)
        return found


def _options(model: BaseModel) -> dict[str, Any]:
    """Return a model's options. `dict(model)` would try to call an option named `keys`."""
    return dict(iter(model))


def _digest(file: Path) -> str:
    return _digest_at(file, Status.of_file(file).stamp)


@lru_cache(maxsize=4096)
def _digest_at(file: Path, stamp: str) -> str:
    return digest_file(file)


def _declared(kind: type[BaseModel]) -> set[str]:
    return {key for name, field in kind.model_fields.items() for key in (name, field.alias or name)}


def instantiate(
    parent: type[P],
    data: Mapping[str, Any],
    shared: Collection[str],
    base: Path,
) -> Instance[P]:
    """Import and validate the class that `data["kind"]` names, and create it from `data`.

    The `shared` options belong to the adapter, and are not passed to the user's class.
    """
    kind = data["kind"]
    found, code = import_class(kind, base)
    if not (isinstance(found, type) and issubclass(found, parent)):
        raise invalid(
            f"{kind} must be a subclass of embedding_assets.plugins.{parent.__name__} to be "
            "used here. Change its base class, or move it to the section for its kind.",
            "kind",
        )
    keys = {name: field.alias or name for name, field in found.model_fields.items()}
    for name in sorted(_declared(found) & set(shared)):
        raise invalid(f"{kind} declares `{name}`, an option of every such kind. Rename it.", "kind")
    for name in keys:
        if callable(getattr(parent, name, None)) and not hasattr(BaseModel, name):
            raise invalid(f"{kind} has an option named as its method `{name}`. Rename it.", "kind")
    if inspect.isabstract(found):
        missing = " and ".join(f"`{name}`" for name in sorted(found.__abstractmethods__))
        raise invalid(f"{kind} has no method {missing}. Define it.", "kind")
    valid = [*shared, *keys.values()]
    for key in data:
        if key not in valid:
            raise invalid(unknown("key", key, valid), str(key))
    plugin = found.model_validate({key: data[key] for key in data if key not in shared})
    return Instance(kind, _located(plugin, base), code, base)


def _located(value: Any, base: Path) -> Any:
    """Return `value` with every `Path` in it made absolute."""
    if isinstance(value, Path):
        return locate(base, value.as_posix())
    if isinstance(value, BaseModel):
        return BaseModel.model_copy(value, update=_located(_options(value), base))
    if is_dataclass(value) and not isinstance(value, type):
        return replace(value, **_located(vars(value), base))
    if isinstance(value, dict):
        return {key: _located(inner, base) for key, inner in value.items()}
    if type(value) in (list, tuple, set, frozenset):
        return type(value)(_located(inner, base) for inner in value)
    return value
