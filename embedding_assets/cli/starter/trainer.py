"""Drafts the dataset config for sd-scripts or musubi-tuner that goes with a recipe."""

import json
import re
from pathlib import Path
from typing import Any, NamedTuple

from embedding_assets.core.options import locate
from embedding_assets.encoders.vae import VaeEncoder
from embedding_assets.exports.musubi_cache import MusubiCache
from embedding_assets.images.decode import EXTENSIONS
from embedding_assets.pipeline.loading import parse_spec
from embedding_assets.pipeline.spec import Spec
from embedding_assets.sources import listing
from embedding_assets.sources.folder import split_name
from embedding_assets.store.locations import Location, local


class TrainerConfig(NamedTuple):
    """A trainer's dataset config: its file name, its TOML text, and messages for the user."""

    name: str
    text: str
    messages: list[str]


def _stops_the_trainer(file: Path) -> bool:
    """Whether a caption file is empty or not UTF-8, either of which the trainer refuses."""
    try:
        return not file.read_bytes().decode()
    except UnicodeError:
        return True
    except OSError:
        return False


def trainer_config(
    pipeline_text: str, source: Path, ignored: frozenset[Location], name: str, is_captioned: bool
) -> TrainerConfig:
    """Return the sd-scripts config: a subset for each image folder, and the pipeline's buckets."""
    encoder = parse_spec(pipeline_text, name).image_embeddings["vae"]
    assert isinstance(encoder, VaeEncoder)
    buckets, extension = encoder.buckets, re.findall(r"--caption_extension (\S+)", pipeline_text)[0]
    general = {
        "caption_extension": extension,
        "resolution": buckets.resolution,
        "enable_bucket": buckets.enable,
        "min_bucket_reso": buckets.min,
        "max_bucket_reso": buckets.max,
        "bucket_reso_steps": buckets.step,
        "bucket_no_upscale": not buckets.upscale,
    }
    tables: list[tuple[str, dict[str, Any]]] = [("[general]", general), ("[[datasets]]", {})]
    bad: list[Path] = []
    for prefix, names in listing.walk(local(source), ignored):
        if stems := [stem for stem, kind in map(split_name, names) if kind in EXTENSIONS]:
            subset: dict[str, Any] = {"image_dir": str(folder := source / prefix)}
            if named := re.fullmatch(r"([0-9]+)_(.+)", folder.name):
                subset["num_repeats"] = int(named[1])
                subset |= {} if is_captioned else {"class_tokens": named[2]}
            tables.append(("[[datasets.subsets]]", subset))
            bad += filter(_stops_the_trainer, (folder / (stem + extension) for stem in stems))
    messages = [f"trainer's dataset: --dataset_config {name}"]
    if bad:
        messages.append(
            f"warning: the trainer stops at {len(bad)} empty or non-UTF-8 caption file(s). "
            f"Fill, convert or delete them: {', '.join(map(str, bad[:20]))}"
        )
    return TrainerConfig(name, _as_toml(tables), messages)


def musubi_config(spec: Spec, base: Path, name: str) -> TrainerConfig | None:
    """Return the musubi-tuner config, or None if the pipeline has no `musubi_cache`.

    Training reads only the cache folder, so the config also gives it as the media folder.
    """
    for export in (e for e in spec.exports.values() if isinstance(e, MusubiCache)):
        encoder, folder = spec.columns[export.latents.column], str(locate(base, export.path))
        assert isinstance(encoder, VaeEncoder)
        general = {"resolution": encoder.buckets.size, "enable_bucket": True, "batch_size": 1}
        dataset: dict[str, Any] = {
            f"{encoder.modality}_directory": folder,
            "cache_directory": folder,
        }
        if encoder.modality == "video":
            dataset |= {"frame_extraction": "full", "target_frames": [1]}
        text = (
            "# Keep `resolution` equal to `buckets.resolution` in the pipeline file.\n"
            "# Training reads only the cache, so the media folder and frames are not used.\n"
        ) + _as_toml([("[general]", general), ("[[datasets]]", dataset)])
        return TrainerConfig(name, text, [f"trainer's dataset: {name}"])
    return None


def _as_toml(tables: list[tuple[str, dict[str, Any]]]) -> str:
    return "\n".join(
        f"{title}\n"
        + "".join(f"{k} = {json.dumps(v, ensure_ascii=False)}\n" for k, v in values.items())
        for title, values in tables
    )
