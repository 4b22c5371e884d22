"""Resolves `model:` to exact files. A hub model is pinned to a commit; a local one is hashed."""

import json
import os
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any

from embedding_assets.core.digests import digest_of
from embedding_assets.core.errors import EmbeddingAssetsError, PipelineError
from embedding_assets.core.hub import download, find_commit
from embedding_assets.core.options import locate
from embedding_assets.encoders import libraries
from embedding_assets.store import tables
from embedding_assets.store.file_digests import digests_of
from embedding_assets.store.locations import local
from embedding_assets.store.status import Status
from embedding_assets.store.store import Store

SETTINGS = (".json", ".txt", ".model", ".spm", ".codes", ".tiktoken", ".jinja", ".py")
_WEIGHTS = re.compile(
    r"(model|pytorch_model|diffusion_pytorch_model|adapter_model)(-\d+-of-\d+)?\.(safetensors|bin)"
)
_HALF_WEIGHTS = re.compile(r"(diffusion_pytorch_)?model\.fp16(-\d+-of-\d+)?\.safetensors")
_NOT_THE_MODEL = re.compile(r"\..*|onnx|openvino|coreml|original|runs|eval|checkpoint-\d+")


def model_files(names: Iterable[str], folders: Iterable[str]) -> list[str]:
    """Return the weight and settings files among `names` that loading from `folders` can read."""
    tops = set(map(PurePosixPath, folders))

    def is_inside(path: PurePosixPath) -> bool:
        below = (path.relative_to(top) for top in tops if path.is_relative_to(top))
        return any(not any(map(_NOT_THE_MODEL.fullmatch, inner.parts)) for inner in below)

    everything = list(map(PurePosixPath, names))
    inside = list(filter(is_inside, everything))
    paths = {*inside, *(p for p in everything if len(p.parts) == 1 and p.name[0] != ".")}
    weights = [path for path in inside if _WEIGHTS.fullmatch(path.name)]
    # An index may give its shards any names.
    indexed = {
        (path.parent, PurePosixPath(name).suffix)
        for path in inside
        if (name := path.name.removesuffix(".index.json")) != path.name and _WEIGHTS.fullmatch(name)
    } - {(path.parent, path.suffix) for path in weights}
    weights += [path for path in inside if (path.parent, path.suffix) in indexed]
    weights = weights or [path for path in inside if _HALF_WEIGHTS.fullmatch(path.name)]
    safe = {path.parent for path in weights if path.suffix == ".safetensors"}
    weights = [path for path in weights if path.suffix == ".safetensors" or path.parent not in safe]
    return sorted(str(path) for path in (*weights, *(p for p in paths if p.suffix in SETTINGS)))


def variant_in(folder: Path) -> str | None:
    """Return `fp16` for a diffusers folder that has only fp16 weights, and otherwise None."""
    files = model_files((path.name for path in folder.iterdir()), [""])
    return "fp16" if any(map(_HALF_WEIGHTS.fullmatch, files)) else None


def _chosen_files(
    model: str, everything: list[str], folders: list[str], open_clip: bool | None
) -> tuple[list[str], bool]:
    """Return the files to read, and whether they are OpenCLIP's. If `open_clip` is None, the
    repository's files decide."""
    names, top = model_files(everything, folders), PurePosixPath(folders[0])
    settings = [name for name in names if name.endswith(SETTINGS)]
    if open_clip is None:
        has_config = any(str(top / name) in names for name in ("config.json", "modules.json"))
        has_others = has_config and settings != names
        open_clip = str(top / libraries.OPEN_CLIP_CONFIG) in names and not has_others
    if open_clip:
        names = sorted([*settings, libraries.open_clip_weights(model, everything, folders[0])])
    return names, open_clip


@dataclass(frozen=True)
class Checkpoint:
    """The files of one exact version of a model. Hub files are downloaded on first use."""

    name: str
    """The model's name or path, as the pipeline file gives it."""
    identity: str
    """The hub commit, or the digest of a folder's files."""
    names: tuple[str, ...]
    local: Path | None
    store: Store | None
    is_open_clip: bool = False
    is_partial: bool = False
    """Whether `names` lists only the files that were in the download cache, and so may lack
    some."""
    was_completed: bool = False
    """Whether the store first pinned a partial list of files, and the hub has since added to it."""
    weights: tuple[Path, ...] = ()
    """Files to take the weights from, in place of the model's own."""
    weights_digest: str = ""

    def _fetch(self, name: str) -> Path:
        return self.local / name if self.local else download(self.name, name, self.identity)

    def folder(self, *, weights: bool = True) -> Path:
        """Return the model's local folder, downloading its files if needed. With `weights=False`,
        only the .json and .py files are downloaded."""
        if self.local:
            return self.local
        names = [name for name in self.names if weights or name.endswith((".json", ".py"))]
        paths = [self._fetch(name) for name in names]
        return paths[0].parents[len(PurePosixPath(names[0]).parts) - 1]

    def has(self, folder: str, name: str) -> bool:
        return str(PurePosixPath(folder, name)) in self.names

    def file(self, folder: str, name: str) -> Path:
        """Return the local path of one of the model's files, downloading it if needed."""
        return self._fetch(str(PurePosixPath(folder, name)))

    def read_json(self, folder: str, name: str) -> Any:
        """Parse one of the model's JSON files. Return `{}` if the model has no such file."""
        if not self.has(folder, name):
            return {}
        try:
            return json.loads(self.file(folder, name).read_bytes())
        except ValueError as error:
            raise PipelineError(
                f"{name} of the model {self.name!r} is not JSON ({error}). Copy the model again."
            ) from None

    def backbone(self, subfolder: str | None) -> str:
        """Return the folder of the transformer's config. A sentence-transformers model may keep
        that config below `subfolder`."""
        folder = subfolder or ""
        modules = self.read_json(folder, "modules.json")
        return str(PurePosixPath(folder, modules[0]["path"] if modules else ""))

    def fact(self, question: object, find_out: Callable[[], Any] | None) -> Any:
        """Return a cached fact about the model, calling `find_out` if it is not known yet.

        The store keeps the answer under `question`, so that later runs need not import torch to
        work it out. Without `find_out`, an unknown fact is None.
        """
        name = f"fact-{digest_of(self.identity, question)}.json"
        if self._facts.get(name) is None and self.store is not None:
            self._facts[name] = tables.read_json(self.store.models / name)
        if self._facts.get(name) is None and find_out is not None:
            theirs = self.store and self.store.others.read_json(f"models/{name}")
            self._facts[name] = find_out() if theirs is None else theirs
            if self.store is not None and self.store.writable:
                self.store.write_json(self.store.models / name, self._facts[name])
        return self._facts.get(name)

    @cached_property
    def _facts(self) -> dict[str, Any]:
        return {}


def resolve(
    model: str,
    revision: str | None,
    folders: Iterable[str],
    base: Path,
    store: Store | None,
    open_clip: bool | None = None,
) -> Checkpoint:
    """Find `model` in a local folder or on the hub. A hub model's commit is pinned in `store`, if
    the store is writable."""
    model, folders = libraries.without_scheme(model), list(folders)
    folder = locate(base, model.replace("\\", "/"))
    if folder.is_dir():
        return _local(model, folder, folders, store, open_clip)
    if folder.is_file():
        raise PipelineError(
            f"The model {model!r} is a single file. Set `model:` to a hub name, or to a folder "
            "with the model's config. A text encoder then takes the file under `weights:`."
        )
    if re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", model):
        model = libraries.repository_of(model)
        pin = pinned(model, revision, store)
        names, open_clip = _chosen_files(model, pin["files"], folders, open_clip)
        state = _is_partial(pin), pin.get("completed", False)
        return Checkpoint(model, pin["commit"], tuple(names), None, store, open_clip, *state)
    raise PipelineError(
        f"The model {model!r} is not a hub name, and there is no folder {folder}. Correct "
        "`model:`; a folder is relative to the pipeline file."
    )


def files_in(folder: Path) -> list[str]:
    """Return the paths of all files below a folder, also through links."""
    found = os.walk(folder, followlinks=True)
    return [Path(top, n).relative_to(folder).as_posix() for top, _, names in found for n in names]


def _local(
    model: str, folder: Path, folders: list[str], store: Store | None, open_clip: bool | None
) -> Checkpoint:
    names, open_clip = _chosen_files(model, files_in(folder), folders, open_clip)
    label = digest_of(model, folders, *["open_clip"] * open_clip)
    identity = digest_of(file_digests(label, folder, names, store))
    return Checkpoint(model, identity, tuple(names), folder, store, open_clip)


def single_file(model: str, base: Path, store: Store | None) -> Checkpoint:
    """Return the checkpoint of a single weights file. Its identity is the digest of the file's
    bytes, whatever the file's name."""
    file = locate(base, model.replace("\\", "/"))
    if not file.is_file():
        raise PipelineError(
            f"There is no model file {file}. Correct `model:`; it is relative to the pipeline file."
        )
    digests = file_digests(digest_of(model), file.parent, [file.name], store)
    return Checkpoint(model, digests[file.name], (file.name,), file.parent, store)


def file_digests(label: str, folder: Path, names: list[str], store: Store | None) -> dict[str, str]:
    stamps = {name: Status.of_file(folder / name).stamp for name in names}
    return digests_of(local(folder), stamps, store, f"models/folder-{label}.json")


def _is_partial(pin: dict[str, Any]) -> bool:
    """Return whether a pin may list only some of the repository's files.

    Every repository has a `.gitattributes`, and only a full download fetches that file.
    """
    return not pin.get("listed") and ".gitattributes" not in pin["files"]


def pinned(model: str, revision: str | None, store: Store | None) -> dict[str, Any]:
    """Return a repository's pin, with its `commit` and `files`. If `store` has no pin yet, make
    one, and save it if the store is writable."""
    name = f"models/pin-{digest_of(model, revision)}.json"
    stored: Any = store and tables.read_json(store.root / name)
    # Under a later commit than another store's, none of that store's arrays could be reused.
    pin: Any = stored or (store and store.others.read_json(name))
    if pin is None:
        commit, files, is_listed = find_commit(model, revision)
        pin = {
            "model": model,
            "revision": revision,
            "commit": commit,
            "files": files,
            "listed": is_listed,
        }
    elif _is_partial(pin):
        with suppress(EmbeddingAssetsError):
            _, files, is_listed = find_commit(model, pin["commit"])
            if is_listed or set(files) > set(pin["files"]):
                pin = pin | {
                    "files": files,
                    "listed": is_listed,
                    "completed": set(files) != set(pin["files"]),
                }
    if store is not None and store.writable and pin != stored:
        with store.lock("models"):  # Of two first runs, the second takes the first's commit.
            pin = pin if stored else tables.read_json(store.root / name) or pin
            store.write_json(store.root / name, pin)
    return dict(pin)
