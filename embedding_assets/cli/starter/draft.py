"""The text of a new pipeline file."""

import os
import re
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import yaml

from embedding_assets.cli.starter.inspection import (
    Flags,
    Inspection,
    estimate_samples,
    inspect_source,
    kind_of,
)
from embedding_assets.core.errors import PipelineError
from embedding_assets.core.sample import Sample
from embedding_assets.pipeline import recipes
from embedding_assets.pipeline.loading import parse_spec
from embedding_assets.pipeline.spec import Spec
from embedding_assets.sources import listing
from embedding_assets.sources.base import ScanContext
from embedding_assets.store.locations import Location, Locator, local

_SIGLIP = "google/siglip-base-patch16-224"
_SAMPLES_TRIED = 200
_SHARD_SIZES = (1000, 2000, 5000, 10_000, 20_000, 50_000, 100_000)
_MOST_SHARDS = 5000
_CAPTIONS_FOUND = "caption: each image's text file or metadata (--text)"
_NO_CAPTIONS = "caption: none (--text). If a table holds the captions, run `init` on that table."


@dataclass(frozen=True)
class Draft:
    text: str
    messages: list[str]


def shard_size_for(samples: int) -> int:
    """The smallest usual size that keeps the partitions few enough for Dagster to be quick."""
    return next((s for s in _SHARD_SIZES if samples <= s * _MOST_SHARDS), _SHARD_SIZES[-1])


def draft(source: Path, file: Path, recipe: str | None, flags: Flags) -> Draft:
    """A pipeline file for `source`, tried on its first samples. Both paths are absolute."""
    base = file.parent
    ignored = frozenset(local(base / name) for name in ("store", "shards", "dagster_home"))
    if flags.images and not flags.images.is_dir():
        raise PipelineError(f"--images: there is no folder {flags.images}.")
    kind = kind_of(source, ignored)
    if recipe is None:
        found = inspect_source(source, kind, flags, ignored)
        header = _header(source, kind, found, base)
        trial = _first_samples(parse_spec(header, file.name), base, ignored)
        found.has_texts &= any(any(sample.texts.values()) for sample in trial)
        if kind in ("folder", "webdataset"):
            found.messages.append(_CAPTIONS_FOUND if found.has_texts else _NO_CAPTIONS)
        text, messages = header + _body(found, kind), found.messages
    else:
        text, kind = _from_recipe(recipe, source, kind, flags, base)
        trial, messages = _first_samples(parse_spec(text, file.name), base, ignored), []
    size = shard_size_for(estimate_samples(source, kind, ignored))
    text = re.sub(r"(?m)^shard_size: (\d+)", lambda m: f"shard_size: {max(size, int(m[1]))}", text)
    parse_spec(text, file.name)
    return Draft(text, [f"source: {kind}", *messages, *_doubts(trial)])


def _first_samples(spec: Spec, base: Path, ignored: frozenset[Location]) -> list[Sample]:
    columns = tuple(column for export in spec.exports.values() for column in export.path_columns)
    scan = ScanContext(Locator(base), ignored=ignored, path_columns=columns)
    samples = [found.sample for found in islice(spec.source.samples(scan), _SAMPLES_TRIED)]
    if not samples:
        raise PipelineError(" ".join([f"{spec.source.path} holds no samples.", *scan.warnings]))
    return samples


def _doubts(samples: list[Sample]) -> list[str]:
    problems = [
        [ref.problem for ref in sample.images.values() if ref.problem]
        for sample in samples
        if sample.status == "kept"
    ]
    if not problems or not all(problems):
        return []
    return [
        f"warning: none of the first {len(problems)} samples has its image ({problems[0][0]}). "
        "If the images are elsewhere, run `init` again with `--images DIR --force`."
    ]


def _written(value: Any, base: Path) -> str:
    """A value as one line of YAML. A path near the pipeline file is relative, so both can move."""
    if isinstance(value, Path):
        near = value.is_relative_to(base.parent) and base.parent != base.parent.parent
        value = Path(os.path.relpath(value, base) if near else value).as_posix()
    listed = yaml.safe_dump(
        [value], default_flow_style=True, allow_unicode=True, width=1 << 20, sort_keys=False
    )
    return listed.strip()[1:-1]


def _from_recipe(name: str, source: Path, kind: str, flags: Flags, base: Path) -> tuple[str, str]:
    if flags.key or flags.image or flags.texts:
        raise PipelineError(
            "A recipe names its own columns. Leave out --key, --image and --text, and edit "
            "`source:` in the file that `init` writes."
        )
    text = recipes.text(name, kind)
    wanted = parse_spec(text, name).source.kind
    # A folder of tables may hold the images too, and then looks like a folder of images.
    if wanted != kind and (wanted, kind) != ("table", "folder"):
        raise PipelineError(
            f"The recipe {name!r} reads a {wanted} source, and {source} is a {kind} source. Check "
            "the path, or run `init` without a recipe and copy the entries that you need."
        )
    if flags.images and wanted != "table":
        raise PipelineError(f"--images is for tables, and this is a {wanted} source.")
    lines = f"  path: {_written(source, base)}\n"
    images = flags.images or Path(listing.root_of(local(source))) / "images"
    if wanted == "table" and images.is_dir():
        lines += f"  image_root: {_written(images, base)}\n"
    return re.sub(r"(?m)^  path: .*\n", lambda _: lines, text, count=1), wanted


def _header(source: Path, kind: str, found: Inspection, base: Path) -> str:
    named = source if source.exists() else Path(listing.root_of(local(source)))
    name = re.sub(r"[^A-Za-z0-9]+", "_", named.name.partition(".")[0]).strip("_") or "dataset"
    options = {"kind": kind, "path": source, **found.options}
    return (
        "# Paths are relative to this file. `embedding-assets plan` shows what a run would do.\n"
        f"name: {_written(name.lower(), base)}\n"
        "source:\n"
        + "".join(f"  {option}: {_written(value, base)}\n" for option, value in options.items())
        + "store: store  # Arrays and receipts. Keep it: it is what makes a rerun cheap.\n"
    )


def _body(found: Inspection, kind: str) -> str:
    lines = (
        ["# Each tar is a shard; set `shard_size` to change that."]
        if kind == "webdataset"
        else ["shard_size: 1000"]
    )
    texts = list(found.options.get("texts", ["caption"]))
    images = list(found.options.get("images", ["image"]))
    if not found.has_images:
        return "\n".join([
            *lines,
            "text_embeddings:",
            "  minilm:",
            "    model: sentence-transformers/all-MiniLM-L6-v2  # A hub name or a local folder.",
            "exports:",
            "  vectors:",
            "    kind: parquet",
            "    path: vectors",
            f"    arrays: {{embedding: minilm/{texts[0]}}}\n",
        ])  # fmt: skip
    if found.has_texts:
        lines += [
            "text_embeddings:",
            "  siglip_text:",
            f"    model: {_SIGLIP}",
            "    # empty_text: encode  # Keeps the samples that have no caption.",
        ]
    lines += [
        "image_embeddings:",
        "  siglip_image:",
        f"    model: {_SIGLIP}  # A hub name or a local folder.",
    ]
    if found.has_texts:
        lines += [
            "# To drop the captions that do not match their image:",
            "# filters:",
            "#   - kind: caption_similarity",
            f"#     image: siglip_image/{images[0]}",
            f"#     text: siglip_text/{texts[0]}",
            "#     threshold: 0.04  # For SigLIP. CLIP's usual threshold is 0.26.",
        ]
    lines += [
        "exports:",
        "  filtered_shards:",
        "    kind: webdataset",
        "    path: shards",
        f"    arrays: {{siglip.npy: siglip_image/{images[0]}}}\n",
    ]
    return "\n".join(lines)
