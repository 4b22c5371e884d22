"""Builds the cards that show samples in the report. Caps on them limit the file's size."""

import base64
import io
from collections import defaultdict
from collections.abc import Collection
from typing import Any

from embedding_assets.core.errors import SampleError, SourceChangedError, reason_code
from embedding_assets.core.options import Limits
from embedding_assets.filters.base import Filter
from embedding_assets.images.pillow import Image
from embedding_assets.media import MEDIA
from embedding_assets.report.findings import SampleRef, deciding_item
from embedding_assets.store.reader import DatasetReader, ShardReader

MOST_CARDS = 1200
"""The most cards in a report. Each is under 16 kB: 12 kB of base64, and three texts of at most 6
bytes a character."""

_THUMBNAIL_BYTES = 9000
_CHARACTERS = 200
_LONGEST_KEY = 1024
_ATTEMPTS = ((224, 75), (224, 55), (160, 55), (112, 50), (64, 40))
"""The long sides and JPEG qualities to try in turn, until a thumbnail is small enough."""


class Cards:
    """Collects the report's cards, each with a sample's key, text, outcome and thumbnail.

    `add` reserves cards and `fill` reads them all afterwards, so that each shard is opened once.
    """

    def __init__(self, hidden: Collection[str] = ()) -> None:
        """A sample whose reason has a code in `hidden` shows only its key and that reason."""
        self._hidden = hidden
        self.cards: list[dict[str, Any]] = []
        self.images: list[str] = []
        self.unreadable = 0
        self._wanted: defaultdict[str, list[tuple[int, str, Filter | None]]] = defaultdict(list)

    def add(self, sample: SampleRef, entry: Filter | None = None) -> int:
        """Reserve a card and return its number. The card shows the text that `entry` scored."""
        self._wanted[sample.shard].append((len(self.cards), sample.key, entry))
        self.cards.append({})
        return len(self.cards) - 1

    def fill(self, dataset: DatasetReader, limits: Limits) -> None:
        for name, wanted in self._wanted.items():
            with dataset.open(name) as shard:
                keys = dict.fromkeys(key for _, key, _ in wanted)
                shown = (
                    k for k in keys if reason_code(shard.decisions[k].reason) not in self._hidden
                )
                images = {key: self._image(shard, key, limits) for key in shown}
                for number, key, entry in wanted:
                    rest = (
                        {"image": images[key]}
                        if key in images
                        else {"image": None, "text": "", "mark": None}
                    )
                    self.cards[number] = _card(shard, key, entry) | rest

    def _image(self, shard: ShardReader, key: str, limits: Limits) -> int | None:
        field, ref = next(iter(shard.samples[key].images.items()), ("", None))
        if ref is None or not ref.digest or ref.problem:
            return None
        try:
            media = MEDIA[shard.fields[field].modality]
            content = shard.content_of(ref) if media.reads_in_pieces else shard.read_image(ref)
            data = _small_jpeg(media.preview(content, limits, _ATTEMPTS[0][0]))
        except SampleError:  # It has failed, or is a ready tensor.
            return None
        except (SourceChangedError, OSError):
            self.unreadable += 1
            return None
        self.images.append(base64.b64encode(data).decode())
        return len(self.images) - 1


def _card(shard: ShardReader, key: str, entry: Filter | None) -> dict[str, Any]:
    texts, decision = shard.samples[key].texts, shard.decisions[key]
    item = deciding_item(entry, decision) if entry else None
    if item and texts.get(item[1]):
        text = texts[item[1]][item[2]]
    else:
        text = next((c[(decision.captions[f] or [0])[0]] for f, c in texts.items() if c), "")
    shown = {"key": key, "text": text, "reason": decision.reason}
    card = {n: t[:_CHARACTERS] + "…" * (len(t) > _CHARACTERS) for n, t in shown.items()}
    is_listable = len(key) <= _LONGEST_KEY and "\n" not in key and "\r" not in key
    # `mark` is what the user's lists would hold of it. It is left out where it equals `key`.
    mark = key.strip() if is_listable and decision.status != "failed" else None
    return card | {"status": decision.status} | ({} if mark == card["key"] else {"mark": mark})


def _small_jpeg(image: Image.Image) -> bytes:
    for side, quality in _ATTEMPTS:
        image.thumbnail((side, side))
        file = io.BytesIO()
        image.save(file, "JPEG", quality=quality)
        if file.tell() <= _THUMBNAIL_BYTES:
            break
    return file.getvalue()
