"""A client for the Hugging Face hub, which falls back on the download cache when offline."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

from embedding_assets.core.errors import EmbeddingAssetsError, PipelineError
from embedding_assets.core.rate_limits import wait_asked_for

T = TypeVar("T")

_REFUSED = (401, 403, 404)
_BUSY = (429, 500, 502, 503, 504)
_WAITS = (1, 2, 4, 8)
"""The seconds to wait before each retry, unless the hub says how long."""


@contextmanager
def quiet(library: str) -> Iterator[None]:
    """Make an imported library log only errors during the block, and then restore its log level."""
    logger = logging.getLogger(library)
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


def download(model: str, name: str, commit: str, repo_type: str = "model") -> Path:
    """Download one file of a repository, and return its local path.

    A cached file needs no network. `huggingface_hub` retries by itself if the hub is busy.
    """
    from huggingface_hub import hf_hub_download

    try:
        with quiet("huggingface_hub"):
            return Path(hf_hub_download(model, name, revision=commit, repo_type=repo_type))
    except Exception as error:
        raise _unavailable(model, error, repo_type) from None


def dataset_files(dataset: str, revision: str | None) -> tuple[str, dict[str, tuple[int, str]]]:
    """Return the commit that `revision` stands for, and each file's size and blob id by path."""
    try:
        commit = _ask(lambda api: api.dataset_info(dataset, revision=revision, timeout=30)).sha
        options = {"recursive": True, "revision": commit, "repo_type": "dataset"}
        tree = _ask(lambda api: list(api.list_repo_tree(dataset, **options)))
    except Exception as error:
        raise _unavailable(dataset, error, "dataset") from None
    return commit, {f.path: (f.size, f.blob_id) for f in tree if hasattr(f, "blob_id")}


def _cache_of(model: str) -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE, f"models--{model.replace('/', '--')}")


def is_known_absent(model: str, commit: str, name: str) -> bool:
    """Return whether the download cache has noted that a commit has no such file."""
    return (_cache_of(model) / ".no_exist" / commit / name).exists()


def find_commit(model: str, revision: str | None) -> tuple[str, list[str], bool]:
    """Return the commit that `revision` stands for, its files, and whether the hub listed them.

    If the hub cannot be reached, the files are those in the download cache, which may be only some.
    """
    cache = _cache_of(model)
    try:
        info = _ask(lambda api: api.model_info(model, revision=revision, timeout=30))
    except Exception as error:
        if _status(error) in _REFUSED or (snapshot := _cached(cache, revision)) is None:
            raise _unavailable(model, error) from None
        files = (path for path in snapshot.rglob("*") if path.is_file())
        return snapshot.name, [path.relative_to(snapshot).as_posix() for path in files], False
    if revision != info.sha:
        with suppress(OSError):  # Downloads are by commit, for which the client writes no ref.
            ref = cache / "refs" / (revision or "main")
            ref.parent.mkdir(parents=True, exist_ok=True)
            ref.write_text(info.sha)
    names = [file.rfilename for file in info.siblings or ()]
    for name in {"modules.json", "sentence_bert_config.json"}.difference(names):
        with suppress(OSError):  # As the client would note it, for a later run with no network.
            (folder := cache / ".no_exist" / info.sha).mkdir(parents=True, exist_ok=True)
            (folder / name).touch()
    return info.sha, names, True


def _ask(question: Callable[[Any], T]) -> T:
    from huggingface_hub import HfApi
    from huggingface_hub.errors import HfHubHTTPError

    with quiet("huggingface_hub"):
        for wait in _WAITS:
            try:
                return question(HfApi())
            except HfHubHTTPError as error:
                if error.response.status_code not in _BUSY:
                    raise
                time.sleep(min(wait_asked_for(error.response.headers), 300) or wait)
        return question(HfApi())


def _cached(cache: Path, revision: str | None) -> Path | None:
    """Return the revision's snapshot folder in the download cache, or None.

    If `main` has no ref, its snapshot is the only one that no other ref names.
    """
    files = filter(Path.is_file, (cache / "refs").rglob("*"))
    refs = {file.relative_to(cache / "refs").as_posix(): file.read_text().strip() for file in files}
    commit = refs.get(revision or "main", None if revision == "main" else revision)
    found = [
        snapshot
        for snapshot in cache.glob("snapshots/*")
        if (snapshot.name == commit if commit else snapshot.name not in refs.values())
        # `plan` fetches only settings. A pin made from those would never load.
        and any(path.suffix in (".safetensors", ".bin") for path in snapshot.rglob("*"))
    ]
    return found[0] if len(found) == 1 else None


def _status(error: BaseException | None) -> int | None:
    while error is not None:
        if (response := getattr(error, "response", None)) is not None:
            return int(response.status_code)
        error = error.__cause__
    return None


def _unavailable(model: str, error: Exception, repo_type: str = "model") -> Exception:
    if isinstance(error, OSError) and error.filename:
        return error
    status = _status(error)
    if status in _BUSY:
        return EmbeddingAssetsError(
            f"The hub is too busy to give the {repo_type} {model!r} (HTTP {status}). Run again in "
            "a few minutes; `hf auth login` raises its limit on requests."
        )
    if repo_type == "dataset" and status in _REFUSED:
        return PipelineError(
            f"The hub refused the dataset {model!r} (HTTP {status}). Check its name and revision. "
            f"If it is gated or private, accept its terms at "
            f"https://huggingface.co/datasets/{model} and run `hf auth login`."
        )
    if repo_type == "dataset":
        return EmbeddingAssetsError(
            f"The hub cannot be reached for the dataset {model!r} ({type(error).__name__}). Check "
            "the network and HF_HUB_OFFLINE, or download it and give its folder as the source."
        )
    if status in _REFUSED:
        return PipelineError(
            f"The model {model!r} is not a local folder, and the hub refused it (HTTP {status}). "
            f"Check `model:` and `revision:`. If it is gated or private, accept its terms at "
            f"https://huggingface.co/{model} and run `hf auth login`."
        )
    return EmbeddingAssetsError(
        f"The model {model!r} is neither a local folder nor in the download cache, and the hub "
        f"cannot be reached ({type(error).__name__}). Check the network and HF_HUB_OFFLINE, set "
        "`revision:` to a commit that is cached, or point `model:` at a local folder."
    )
