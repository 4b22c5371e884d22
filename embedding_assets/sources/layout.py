"""Infers splits, partitions and class labels from the names of a dataset's files and folders.

Splits are resolved as the datasets library resolves them, and partitions as `pyarrow.dataset` does.
"""

import posixpath
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any
from urllib.parse import unquote

import yaml
from fsspec.utils import glob_translate

from embedding_assets.core.options import HUB_DATASET
from embedding_assets.store.locations import Location

_SPLIT_WORDS = {
    "train": {"train", "training"},
    "validation": {"validation", "valid", "dev", "val"},
    "test": {"test", "testing", "eval", "evaluation"},
}
_SEPARATORS = re.compile(r"[-._ 0-9/]+")
_NUMBERED = re.compile(r"(\w+(?:\.\w+)*)-[0-9]{5}-of-[0-9]{5}[^/]*\.[^/]*")
_FRONT_MATTER = re.compile(rb"(?s)(?:\xef\xbb\xbf)?\s*---\r?\n(.*?)\n---")


def split_named_in(text: str) -> str | None:
    """Return the split that a word of the text stands for, as `val` does in `coco_val2014`."""
    words = set(_SEPARATORS.split(text))
    return next((split for split, own in _SPLIT_WORDS.items() if own & words), None)


def _by_folder(name: str) -> str | None:
    return split_named_in(posixpath.dirname(name))


def _by_file(name: str) -> str | None:
    return split_named_in(posixpath.basename(name).rpartition(".")[0])


def _by_number(name: str) -> str | None:
    found = _NUMBERED.fullmatch(posixpath.basename(name))
    return found[1] if found else None


def _card_patterns(card: Location) -> Iterator[tuple[str, str]]:
    """Yield each pattern under `data_files` in a dataset card, with its split."""
    with suppress(PermissionError, yaml.YAMLError, LookupError, TypeError, AttributeError):
        found = _FRONT_MATTER.match(card.read_bytes()) if card.is_file() else None
        for config in yaml.safe_load(found[1])["configs"] if found else ():
            listed = config.get("data_files", [])
            for entry in listed if isinstance(listed, list) else [listed]:
                split, paths = (
                    ("train", entry) if isinstance(entry, str) else (entry["split"], entry["path"])
                )
                for path in [paths] if isinstance(paths, str) else paths:
                    yield posixpath.join(config.get("data_dir", ""), path), str(split)


def _by_card(root: Location) -> Iterator[Callable[[str], str | None]]:
    """Yield a rule from file name to split for each dataset card. A card is in the source's folder,
    or one level up if the source is one subset of a dataset."""
    may_look_up = root.is_local or bool(re.match(f"{HUB_DATASET}/", root.text))
    for folder in (root, *[root.parent] * may_look_up):
        if patterns := list(_card_patterns(folder / "README.md")):
            yield partial(_matched, root.relative_to(folder), patterns)


def _matched(start: str, patterns: list[tuple[str, str]], name: str) -> str | None:
    path = posixpath.join(start, name)
    globs = ((glob_translate(posixpath.normpath(p)), split) for p, split in patterns)
    return next((split for pattern, split in globs if re.match(pattern, path)), None)


def splits_of(root: Location, names: Sequence[str], *, are_images: bool = False) -> dict[str, str]:
    """Return the split of each file that has one. `names` are paths from `root`.

    The first rule that fits any file decides for all of them.
    """

    def in_data(name: str) -> str | None:
        is_in_data = (posixpath.dirname(name) or root.name) == "data"
        return _by_number(name) if is_in_data and not name.endswith(".arrow") else None

    rules = [*_by_card(root), in_data, _by_folder]
    if (root / "dataset_dict.json").is_file():  # `save_to_disk` gives each split a folder.
        rules.insert(0, lambda name: name.rpartition("/")[0] or None)
    if not are_images:
        rules.append(lambda name: _by_file(name) or (is_numbered and _by_number(name)) or None)
    elif all(map(_by_file, names)):  # One `train_station.jpg` among other photos is no split.
        rules.append(_by_file)
    rules.append(lambda name: split_named_in(root.name))
    is_numbered = not are_images and any(_by_number(n) and _by_file(n) for n in names)
    found = ({name: split for name in names if (split := rule(name))} for rule in rules)
    return next(filter(None, found), {})


def split_columns(splits: Mapping[str, str], *, is_asked_for: bool) -> dict[str, dict[str, Any]]:
    """Return each file's `split` source column. If there is only one split, the column is left out
    unless `is_asked_for`."""
    says_something = is_asked_for or len(set(splits.values())) > 1
    return {name: {"split": split} for name, split in splits.items() if says_something}


def partitions_of(names: Sequence[str]) -> dict[str, dict[str, Any]]:
    """Return the source columns that each file gets from Hive folders such as `year=2024/`."""
    found: dict[str, dict[str, Any]] = {name: {} for name in names}
    for name, columns in found.items():
        for column, equals, value in (part.partition("=") for part in name.split("/")[:-1]):
            if equals and column:
                columns[unquote(column)] = (
                    None if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value)
                )
    for column in {column for columns in found.values() for column in columns}:
        filled = [columns for columns in found.values() if columns.get(column) is not None]
        if all(re.fullmatch(r"-?[0-9]{1,9}", columns[column]) for columns in filled):
            for columns in filled:
                columns[column] = int(columns[column])
    return found


def class_names(images: Collection[str]) -> list[str]:
    """Return the names of the images' folders, if there are several and all are at one depth."""
    folders = {posixpath.dirname(image) for image in images}
    names = {posixpath.basename(folder) for folder in folders}
    are_splits = names <= set().union(*_SPLIT_WORDS.values())
    are_shards = all(re.fullmatch(r"[0-9]{5,}", name) for name in names)
    is_level = "" not in folders and len({folder.count("/") for folder in folders}) == 1
    return sorted(names) if len(names) > 1 and is_level and not (are_splits or are_shards) else []
