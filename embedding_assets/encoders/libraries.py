"""Recognises timm and OpenCLIP checkpoints by their names and files, without importing torch."""

import importlib.util
import re
from collections.abc import Container
from pathlib import PurePosixPath

from embedding_assets.core.errors import PipelineError, install_hint

OPEN_CLIP_CONFIG = "open_clip_config.json"
_OPEN_CLIP_WEIGHTS = (
    *("open_clip_model.safetensors", "open_clip_pytorch_model.safetensors"),
    *("open_clip_pytorch_model.bin", "open_clip_pytorch_model.pth"),
    *("model.safetensors", "pytorch_model.bin", "pytorch_model.pth", "model.pth"),
)
"""The names of OpenCLIP's weight files, in the order in which OpenCLIP looks for them."""


def without_scheme(model: str) -> str:
    """Remove a prefix such as `hf-hub:` or `local-dir:`, which timm and OpenCLIP put before
    names."""
    return re.sub(r"^(hf[-_]hub|local[-_]dir):", "", model)


def repository_of(model: str) -> str:
    """Return a model's hub repository: `timm/resnet18.a1_in1k` for timm's `resnet18.a1_in1k`."""
    return f"timm/{model}" if re.fullmatch(r"[a-z]\w*\.[a-z]\w*", model) else model


def open_clip_weights(model: str, names: Container[str], folder: str) -> str:
    """Return the path of an OpenCLIP checkpoint's weight file, or raise if the checkpoint is
    incomplete. Without that file, OpenCLIP would run with random weights."""
    paths = (str(PurePosixPath(folder, name)) for name in _OPEN_CLIP_WEIGHTS)
    weights = next((path for path in paths if path in names), None)
    if weights is None or str(PurePosixPath(folder, OPEN_CLIP_CONFIG)) not in names:
        raise PipelineError(
            f"{model!r} is not a whole OpenCLIP checkpoint, which has {OPEN_CLIP_CONFIG} and "
            f"{_OPEN_CLIP_WEIGHTS[0]} or {_OPEN_CLIP_WEIGHTS[2]}. Check `model:`."
        )
    return weights


def require(library: str, model: str) -> None:
    """Raise unless `library` is installed. The error names the extra of the same name."""
    if importlib.util.find_spec(library) is None:
        raise PipelineError(f"The model {model!r} needs {library}; {install_hint(library)}.")
