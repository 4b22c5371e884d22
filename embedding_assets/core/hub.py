"""Asking the Hugging Face hub, or its download cache when the hub cannot be reached."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from embedding_assets.core.errors import EmbeddingAssetsError, PipelineError

_REFUSED = (401, 403, 404)
_BUSY = (429, 500, 502, 503, 504)
_WAITS = (1, 2, 4, 8)
"""Seconds before each new try, unless the hub says how long."""


@contextmanager
def quiet(library: str) -> Iterator[None]:
    """Let an imported library log only errors, and then give it back its level."""
    logger = logging.getLogger(library)
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


def download(model: str, name: str, commit: str) -> Path:
    """A file that is in the cache is found with no network. The client retries a busy hub."""
    from huggingface_hub import hf_hub_download

    try:
        with quiet("huggingface_hub"):
            return Path(hf_hub_download(model, name, revision=commit))
    except Exception as error:
        raise _unavailable(model, error) from None


def find_commit(model: str, revision: str | None) -> tuple[str, list[str]]:
    """The commit that `revision` stands for, and its files."""
    from huggingface_hub import constants

    cache = Path(constants.HF_HUB_CACHE, f"models--{model.replace('/', '--')}")
    try:
        info = _model_info(model, revision)
    except Exception as error:
        if _status(error) in _REFUSED or (snapshot := _cached(cache, revision)) is None:
            raise _unavailable(model, error) from None
        files = (path for path in snapshot.rglob("*") if path.is_file())
        return snapshot.name, [path.relative_to(snapshot).as_posix() for path in files]
    if revision != info.sha:
        with suppress(OSError):  # Downloads are by commit, for which the client writes no ref.
            ref = cache / "refs" / (revision or "main")
            ref.parent.mkdir(parents=True, exist_ok=True)
            ref.write_text(info.sha)
    return info.sha, [file.rfilename for file in info.siblings or ()]


def _model_info(model: str, revision: str | None) -> Any:
    from huggingface_hub import HfApi
    from huggingface_hub.errors import HfHubHTTPError

    with quiet("huggingface_hub"):
        for wait in _WAITS:
            try:
                return HfApi().model_info(model, revision=revision, timeout=30)
            except HfHubHTTPError as error:
                if error.response.status_code not in _BUSY:
                    raise
                asked = error.response.headers.get("Retry-After", "")
                time.sleep(min(int(asked), 300) if asked.isdigit() else wait)
        return HfApi().model_info(model, revision=revision, timeout=30)


def _cached(cache: Path, revision: str | None) -> Path | None:
    """The revision's snapshot. With no ref for `main`, the only one that no other ref names."""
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


def _unavailable(model: str, error: Exception) -> Exception:
    if isinstance(error, OSError) and error.filename:
        return error
    status = _status(error)
    if status in _REFUSED:
        return PipelineError(
            f"The model {model!r} is not a local folder, and the hub refused it (HTTP {status}). "
            f"Check `model:` and `revision:`. If it is gated or private, accept its terms at "
            f"https://huggingface.co/{model} and run `hf auth login`."
        )
    if status in _BUSY:
        return EmbeddingAssetsError(
            f"The hub is too busy to give the model {model!r} (HTTP {status}). Run again in a few "
            "minutes; `hf auth login` raises its limit on requests."
        )
    return EmbeddingAssetsError(
        f"The model {model!r} is neither a local folder nor in the download cache, and the hub "
        f"cannot be reached ({type(error).__name__}). Check the network and HF_HUB_OFFLINE, set "
        "`revision:` to a commit that is cached, or point `model:` at a local folder."
    )
