"""Drafts the text of a new pipeline file for `init`."""

import importlib.util
import os
import re
import shlex
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from importlib.resources import files
from itertools import islice
from pathlib import Path
from string import Template
from typing import Any

import yaml

from embedding_assets.cli.starter import text_models
from embedding_assets.cli.starter.captioning import captioner_hints, with_captioner
from embedding_assets.cli.starter.inspection import (
    Flags,
    Inspection,
    estimate_samples,
    inspect_source,
    kind_of,
)
from embedding_assets.cli.starter.trainer import musubi_config, trainer_config
from embedding_assets.core.errors import PipelineError, install_hint, unknown
from embedding_assets.core.options import HUB, checked_source
from embedding_assets.core.sample import Sample
from embedding_assets.pipeline import recipes
from embedding_assets.pipeline.loading import parse_spec
from embedding_assets.pipeline.spec import Spec
from embedding_assets.scan.losses import describe_failures
from embedding_assets.scan.sharding import shard_size_for
from embedding_assets.sources import SOURCE_KINDS, listing
from embedding_assets.sources.base import ScanContext
from embedding_assets.sources.hub_datasets import HubDatasets
from embedding_assets.store.locations import Location, Locator, local

_SAMPLES_TRIED, _DOCUMENTS_TRIED = 200, 20
_CAPTIONS_FOUND = "caption: each image's text file or metadata (--text)"
_NO_CAPTIONS = "caption: none (--text). If a table holds the captions, run `init` on that table."
_OWN_COLUMN = re.compile(r'(?m)".*"  # Or (".*")$')
_TRAINER_FLAGS = re.compile(r"(?m)^# Trainer (flags|command):(.*\n(?:#   .*\n)*)")


@dataclass(frozen=True)
class Draft:
    """A drafted pipeline file: its text, messages for the user, and any files that go with it."""

    text: str
    messages: list[str]
    other_files: dict[str, str]
    """The text of each file that goes beside the pipeline file, by file name."""


def _found(place: str, locate: Locator, hub: HubDatasets) -> Location:
    try:
        place = checked_source(place) if "://" in place else place
    except ValueError as error:
        raise PipelineError(f"{place}: {error}") from None
    return locate(hub.pinned(place) if place.startswith(HUB) else place)


def draft(
    place: str, file: Path, recipe: str | None, flags: Flags, captioner: str | None = None
) -> Draft:
    """Draft a pipeline file for a source, and try it on the first samples. Pass absolute paths."""
    base, hub, config_name = file.parent, HubDatasets(), f"{file.stem}_dataset.toml"
    locate = Locator(base, hf=hub)
    named = _found(place, locate, hub)
    ignored = frozenset(local(base / name) for name in ("store", "shards", "dagster_home"))
    if flags.images and not flags.images.is_dir():
        raise PipelineError(f"--images: there is no folder {flags.images}.")
    if flags.kind not in (None, *SOURCE_KINDS):
        raise PipelineError(f"--kind: {unknown('kind', flags.kind, SOURCE_KINDS)}")
    kind, source = (
        (flags.kind, named) if flags.kind else kind_of(named, ignored, as_published=not recipe)
    )
    if recipe is None:
        found = inspect_source(source, kind, flags, ignored)
        header = _header(named, source, kind, found, base)
        trial = _first_samples(parse_spec(header, file.name), locate, ignored)
        found.has_texts &= any(any(sample.texts.values()) for sample in trial)
        if kind in ("folder", "webdataset"):
            found.messages.append(_CAPTIONS_FOUND if found.has_texts else _NO_CAPTIONS)
        found.has_texts |= captioner is not None
        text, messages = header + _body(found, kind, trial, flags.model, base), found.messages
        messages += describe_failures(trial) if kind == "documents" else []
    elif flags.model:
        raise PipelineError("A recipe names its own models. Leave out --model, and edit the file.")
    elif not named.is_local:
        raise PipelineError(
            "With a recipe, `init` looks only at local files. Run it on a few of them, then put "
            "the address under `source.path`."
        )
    else:
        text, kind = _from_recipe(recipe, Path(source), kind, flags, base, ignored)
        text = text.replace("DATASET_CONFIG", shlex.quote(config_name))
        trial = _first_samples(parse_spec(text, file.name), locate, ignored)
        messages = [
            f"trainer {what}: {' '.join(line.strip('# ') for line in lines.splitlines())}"
            for what, lines in _TRAINER_FLAGS.findall(text)
        ]
    if captioner is not None:
        if kind != "folder":
            raise PipelineError(
                f"--captioner is for a folder of images, and this is a {kind} source. Leave it "
                "out, and add `generated_texts:` to the file that `init` writes."
            )
        model = Path(captioner).absolute() if os.path.isdir(captioner) else captioner
        text = with_captioner(text, _written(model, base))
    elif kind == "folder":
        messages += captioner_hints(trial)
    if flags.trigger_word:
        line = f"source:\n  trigger_word: {_written(flags.trigger_word, base)}\n"
        text = re.sub(r"(?m)^  # trigger_word: .*\n", "", text)
        text = re.sub(r"(?m)^source:\n", lambda _: line, text, count=1)
    spec = parse_spec(text, file.name)
    size = shard_size_for(spec, estimate_samples(source, kind, ignored))
    text = re.sub(r"(?m)^shard_size: (\d+)", lambda m: f"shard_size: {max(size, int(m[1]))}", text)
    others, config = {}, musubi_config(spec, base, config_name)
    if "--caption_extension" in text and kind == "folder":
        config = trainer_config(text, Path(source), ignored, config_name, captioner is not None)
    if config:
        others, messages = {config.name: config.text}, [*messages, *config.messages]
    if spec.source.video_fields and not importlib.util.find_spec("av"):
        messages.append(f"warning: reading videos needs PyAV; {install_hint('video')}.")
    text = f"# yaml-language-server: $schema={_schema_path(base)}\n{text}"
    return Draft(text, [f"source: {kind}", *messages, *_missing_image_warnings(trial)], others)


def _schema_path(base: Path) -> str:
    """Return where the installed JSON Schema is, so that it follows every upgrade."""
    path = Path(str(files("embedding_assets.pipeline") / "schema.json"))
    return (path.relative_to(base) if path.is_relative_to(base) else path).as_posix()


def _first_samples(spec: Spec, locate: Locator, ignored: frozenset[Location]) -> list[Sample]:
    downloads = spec.download is not None
    scan = ScanContext(
        locate, spec.limits, ignored, path_columns=spec.path_columns, downloads=downloads
    )
    count = _DOCUMENTS_TRIED if spec.source.kind == "documents" else _SAMPLES_TRIED
    samples = [found.sample for found in islice(spec.source.samples(scan), count)]
    if not samples:
        raise PipelineError(" ".join([f"{spec.source.path} holds no samples.", *scan.warnings]))
    return samples


def _missing_image_warnings(samples: list[Sample]) -> list[str]:
    problems = [
        [ref.problem for ref in sample.images.values() if ref.problem]
        for sample in samples
        if sample.status == "kept"
    ]
    if not problems or not all(problems):
        return []
    return [
        f"warning: none of the first {len(problems)} samples has its image ({problems[0][0]}). "
        "If the files are elsewhere, run `init` again with `--images DIR --force`."
    ]


def _written(value: Any, base: Path) -> str:
    """Format a value as one line of YAML. A path near the pipeline file is made relative.

    The pipeline file and its data can then move together.
    """
    if isinstance(value, Location):
        value = Path(value) if value.is_local else value.text
    if isinstance(value, Path):
        near = value.is_relative_to(base.parent) and base.parent != base.parent.parent
        value = Path(os.path.relpath(value, base) if near else value).as_posix()
    listed = yaml.safe_dump(
        [value], default_flow_style=True, allow_unicode=True, width=1 << 20, sort_keys=False
    )
    return listed.strip()[1:-1]


def _from_recipe(
    name: str, source: Path, kind: str, flags: Flags, base: Path, ignored: frozenset[Location]
) -> tuple[str, str]:
    if flags.key or flags.image or flags.texts:
        raise PipelineError(
            "A recipe names its own columns. Leave out --key, --image and --text, and edit "
            "`source:` in the file that `init` writes."
        )
    text = recipes.text(name, kind)
    usual = parse_spec(text, name).source
    wanted = usual.kind
    # A folder of tables may hold the images too, and then looks like a folder of images.
    if wanted != kind and (wanted, kind) != ("table", "folder"):
        raise PipelineError(
            f"The recipe {name!r} reads a {wanted} source, and {source} is a {kind} source. Check "
            "the path, or run `init` without a recipe and copy the entries that you need."
        )
    if flags.images and wanted != "table":
        raise PipelineError(f"--images is for tables, and this is a {wanted} source.")
    text = _named_after(source, Path(usual.path).stem, text, base)
    if wanted != "table":
        return _with_caption_flag(_located(text, source, None, base), source, ignored), wanted
    folder = Path(listing.root_of(local(source)))
    if usual.video_fields:
        return _with_videos(text, source, flags, base, ignored), wanted
    images = flags.images or folder / "images"
    if _OWN_COLUMN.search(text):
        # Such paths often start at the trainer's repository, some folders above the table.
        for root in (images, folder, base, *folder.parents):
            own = _located(_OWN_COLUMN.sub(r"\1", text), source, root, base)
            with suppress(PipelineError):  # There are no such columns, or they hold web addresses.
                trial = _first_samples(parse_spec(own, name), Locator(base), ignored)
                if any(not ref.problem for sample in trial for ref in sample.images.values()):
                    return own, wanted
    return _located(text, source, images if images.is_dir() else None, base), wanted


def _with_videos(
    text: str, table: Path, flags: Flags, base: Path, ignored: frozenset[Location]
) -> str:
    """Keep the recipe's own place for the videos if they are there. Otherwise, look for them."""
    text_as_it_is = _located(text, table, flags.images, base)
    trial = _first_samples(parse_spec(text_as_it_is, table.name), Locator(base), ignored)
    if all(ref.problem for sample in trial for ref in sample.images.values()):
        found = inspect_source(
            local(table), "table", Flags(images=flags.images, texts=("none",)), ignored
        )
        if found.has_videos:
            line = f"  videos: {_written(found.options['videos'], base)}\n"
            text = re.sub(r"(?m)^  videos: .*\n", lambda _: line, text, count=1)
            text = text.replace("\nstore:", f"\n{_download_lines(found, base)}store:", 1)
            return _located(text, table, found.options.get("image_root"), base)
    return text_as_it_is


def _located(text: str, source: Path, images: Path | None, base: Path) -> str:
    lines = f"  path: {_written(source, base)}\n"
    lines += f"  image_root: {_written(images, base)}\n" if images else ""
    return re.sub(r"(?m)^  path: .*\n", lambda _: lines, text, count=1)


def _named_after(source: Path, usual_stem: str, text: str, base: Path) -> str:
    """Name a recipe's exports after the source file, as `val_embeddings.h5` for `val.csv`.

    A trainer may find its input by that name.
    """
    if not source.is_file():
        return text
    beside = str(source.with_suffix(""))
    text = re.sub(
        rf"(?m)^(    path: ){usual_stem}(_.*)",
        lambda found: found[1] + _written(Path(beside + found[2]), base),
        text,
    )
    table = shlex.quote(f"{beside}.csv")
    return _TRAINER_FLAGS.sub(lambda flags: flags[0].replace(f"{usual_stem}.csv", table), text)


def _with_caption_flag(text: str, source: Path, ignored: frozenset[Location]) -> str:
    """Set `--caption_extension` to the commoner of .txt and .caption. The trainer reads only
    one."""
    if "--caption_extension .txt" not in text:
        return text
    found = Counter(Path(n).suffix for _, ns in listing.walk(local(source), ignored) for n in ns)
    commoner = max(".txt", ".caption", key=found.__getitem__)
    return text.replace("--caption_extension .txt", f"--caption_extension {commoner}")


def _download_lines(found: Inspection, base: Path) -> str:
    if not found.downloads:
        return ""
    return (
        "download:  # Each image is fetched once, and kept in the store.\n"
        "  allow_private: false  # true, for a server on your own network.\n"
        "  # max_side: 512  # Stores larger images shrunk, in place of the originals.\n"
    ) + "".join(f"  # hash_column: {_written(name, base)}\n" for name in found.hashes[:1])


def _header(named: Location, source: Location, kind: str, found: Inspection, base: Path) -> str:
    stem = (named if named.exists() else listing.root_of(named)).name.partition(".")[0]
    stem = stem if named.is_local else stem.partition("@")[0]
    name = re.sub(r"[^A-Za-z0-9]+", "_", stem).strip("_") or "dataset"
    options = {"kind": kind, "path": source, **found.options}
    return (
        "# Paths are relative to this file. `embedding-assets plan` shows what a run would do.\n"
        f"name: {_written(name.lower(), base)}\n"
        "source:\n"
        + "".join(f"  {option}: {_written(value, base)}\n" for option, value in options.items())
        + _download_lines(found, base)
        + "store: store  # The computed arrays. Keep this folder: it makes a rerun cheap.\n"
    )


def _lines(options: dict[str, Any], base: Path) -> str:
    return "".join(f"    {name}: {_written(value, base)}\n" for name, value in options.items())


def _for_vectors(found: Inspection, model: str | None, base: Path) -> str:
    """Return an encoder for each set of vectors that came with the source, and an export."""
    section = (
        "text"
        if found.has_texts or not found.has_images
        else "video"
        if found.has_videos
        else "image"
    )
    body = f"{section}_embeddings:\n"
    for name, options in found.vectors.items():
        body += f"  {name}:\n" + _lines({"kind": "precomputed", **options}, base)
        if model:
            query = text_models.prefixes_of(model).get("query_prefix")
            body += _lines({"model": model} | ({"query_prefix": query} if query else {}), base)
        else:
            body += "    # model: NAME  # The model that made them, to search them by a text.\n"
        found.messages.append(f"vectors: {options.get('column') or options['files']}, as they are")
    return body + "exports:\n  vectors: {kind: parquet, path: vectors}\n"


def _export_of_documents(found: Inspection) -> str:
    if importlib.util.find_spec("lance"):
        return (
            "    kind: lance\n    path: index/passages.lance  # lancedb.connect('index') has it.\n"
        )
    found.messages.append(f"export: Parquet files. For a LanceDB table, {install_hint('lance')}")
    return "    kind: parquet  # Or `lance`, with that extra installed.\n    path: passages\n"


def _body(found: Inspection, kind: str, trial: list[Sample], model: str | None, base: Path) -> str:
    """Return the encoders and the export that suit the source's fields."""
    name = "texts" if not found.has_images else "pairs" if found.has_texts else "images"
    if model and found.has_images and not found.vectors:
        raise PipelineError(
            "--model is for a source with no images. Edit the file that `init` writes."
        )
    if model and os.path.isdir(model):
        model = yaml.safe_load(_written(Path(model).absolute(), base))
    name = kind if kind == "documents" else "videos" if found.has_videos else name
    chosen = model or (text_models.FOR_DOCUMENTS if kind == "documents" else text_models.FOR_TEXTS)
    body = Template((files(__package__) / f"for_{name}.yaml").read_text("utf-8")).substitute(
        text=next(iter(found.options.get("texts", ["caption"]))),
        image=next(iter(found.options.get("images", ["image"]))),
        encoder="text" if model else "minilm",
        model=_written(chosen, base),
        prefixes=_lines(text_models.prefixes_of(chosen), base),
        export=_export_of_documents(found) if kind == "documents" else "",
    )
    if found.has_videos and found.has_texts:
        body = (
            f"text_embeddings:\n  siglip_text:\n    model: google/siglip-base-patch16-224\n{body}"
        )
    body = _for_vectors(found, model, base) if found.vectors else body
    rows = [sample.row for sample in trial]
    if "kind: webdataset" in body:
        columns = _written(list(dict.fromkeys(name for row in rows for name in row)), base)
        body += f"    columns: {columns}  # Remove any source column that is private.\n"
    if any(isinstance(row.get("split"), str) for row in rows):
        body = "splits: {column: split}  # The splits that the dataset was published with.\n" + body
    size = 100 if found.has_videos else 1000
    by_tar = "# Each tar is a shard; set `shard_size` to change that."
    return f"{by_tar if kind == 'webdataset' else f'shard_size: {size}'}\n{body}"
