"""Converts COCO caption files and kohya metadata files, which are not lists of rows, to rows."""

import posixpath
import re
from collections import Counter, defaultdict
from typing import Any

from embedding_assets.core.errors import PipelineError, SampleError
from embedding_assets.sources.base import FLOAT_ID

KOHYA_TEXTS = ("caption", "tags")
_COCO_NAME = re.compile(r"captions_((train|val|test)[0-9]*)\.json(\.gz)?")


_SHARED_ID = SampleError(
    "bad_row", "another image has the same id, so their captions cannot be told apart"
)


def _objects(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(entry, dict) for entry in value)


def _id(value: object) -> str:
    return FLOAT_ID.sub(r"\1", str(value))


def coco_rows(document: dict[str, Any], path: str) -> list[dict[str, Any]] | None:
    """Return a row for each image with its `captions`, or None if the document is not COCO's.

    A standard file name, such as `captions_val2017.json`, also gives `folder` and `split`.
    """
    images, annotations = document.get("images"), document.get("annotations")
    if not (images and annotations and _objects(images) and _objects(annotations)):
        return None
    if "image_id" not in annotations[0] or "id" not in images[0]:
        return None
    name = posixpath.basename(path)
    if not any("caption" in annotation for annotation in annotations):
        raise PipelineError(
            f"{name} is a COCO file with no captions. Name a file such as captions_val2017.json."
        )
    captions: defaultdict[str, list[str]] = defaultdict(list)
    for annotation in annotations:
        caption = annotation.get("caption")
        texts = captions[_id(annotation.get("image_id"))]
        texts += [caption.strip()] if isinstance(caption, str) else []
    named = _COCO_NAME.fullmatch(name)
    shared = {"folder": named[1], "split": named[2]} if named else {}
    distinct = {(_id(image.get("id")), str(image.get("file_name"))): image for image in images}
    uses = Counter(number for number, _ in distinct)
    rows = [
        shared | image | {"captions": captions.get(number, []) if uses[number] == 1 else _SHARED_ID}
        for (number, _), image in distinct.items()
    ]
    listed = {_id(row.get("id")) for row in rows}
    # The captions of an image that is not listed are accounted for as a sample with no image.
    return rows + [
        shared | {"id": i, "captions": c} for i, c in captions.items() if i not in listed
    ]


def kohya_rows(document: dict[str, Any]) -> list[dict[str, Any]] | None:
    """Return a row for each entry of kohya's metadata, or None for any other document. Each entry's
    key is an image's path, or its name with no extension."""
    entries = document.values()
    if not _objects([*entries]) or not any(text in e for e in entries for text in KOHYA_TEXTS):
        return None
    return [
        {"image_key": key, "file_name": re.split(r"[/\\]", key)[-1], **entry}
        for key, entry in document.items()
    ]
