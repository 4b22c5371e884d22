"""Inspects standalone weight files, such as those used with trainers, without importing torch."""

import pickletools
import re
import zipfile
from dataclasses import replace
from pathlib import Path

from safetensors import SafetensorError, safe_open

from embedding_assets.core.digests import digest_of
from embedding_assets.core.errors import PipelineError
from embedding_assets.core.options import locate
from embedding_assets.encoders.checkpoints import SETTINGS, Checkpoint, file_digests

SUFFIXES = (".safetensors", ".pth", ".pt", ".bin")
_ONE_OF_SEVERAL = re.compile(r"(.*-)(\d+)(-of-(\d+)\.\w+)")
_QUANTISED = re.compile(
    r"(^|\.)(scaled_fp8|scale_weight|weight_scale\w*|qweight|absmax|SCB|comfy_quant)$"
)


def weight_names(file: Path) -> list[str]:
    """Return the names of the tensors in a file. For a pickle, return every string in it."""
    try:
        if file.suffix == ".safetensors":
            with safe_open(file, "numpy") as opened:
                return list(opened.keys())
        with zipfile.ZipFile(file) as archive:
            pickled = archive.read(next(n for n in archive.namelist() if n.endswith("data.pkl")))
        return [value for _, value, _ in pickletools.genops(pickled) if isinstance(value, str)]
    except (SafetensorError, zipfile.BadZipFile, StopIteration, ValueError) as error:
        raise PipelineError(
            f"{file} could not be loaded: it is not a whole safetensors or PyTorch file "
            f"({error}). Download it again. GGUF files are not read."
        ) from None


def with_weights(checkpoint: Checkpoint, path: str, base: Path) -> Checkpoint:
    """Return a checkpoint that keeps its settings files, but takes its weights from `path`."""
    files = [locate(base, path)]
    if split := _ONE_OF_SEVERAL.fullmatch(files[0].name):
        names = (f"{split[1]}{n + 1:0{len(split[2])}d}{split[3]}" for n in range(int(split[4])))
        files = list(map(files[0].with_name, names))
    for file in files:
        if not file.is_file():
            raise PipelineError(
                f"There is no file {file}. Correct `weights:`; it is relative to the pipeline file."
            )
        if any(map(_QUANTISED.search, weight_names(file))):
            raise PipelineError(
                f"The weights in {file} are quantised with scales, which are not read. Use the "
                "model's bfloat16 or float16 file."
            )
    digests = file_digests(
        digest_of(path), files[0].parent, [f.name for f in files], checkpoint.store
    )
    return replace(
        checkpoint,
        names=tuple(name for name in checkpoint.names if name.endswith(SETTINGS)),
        weights=tuple(files),
        weights_digest=digest_of([digests[file.name] for file in files]),
    )
