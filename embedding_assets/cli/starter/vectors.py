"""Finds the vectors that came with a source: an embedding column, or clip-retrieval's arrays."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from embedding_assets.store.locations import Location

CLIP_KEY = "image_path"
"""The column by which clip-retrieval names a sample."""
_VECTOR_NAME = re.compile(r"(?i).*(emb|vec|feat).*")
_PRINTED = re.compile(r"\s*\[[-+\deE.,\s]+\]\s*")
_NARROWEST, _WIDE = 2, 64
"""The fewest numbers in a column that is named like vectors, and in any other."""


def clip_retrieval_tables(folder: Location, names: Sequence[str]) -> Location | None:
    has_arrays = any(re.fullmatch(r"(img|text)_emb/\w+\.npy", name) for name in names)
    has_tables = any(re.fullmatch(r"metadata/\w+\.parquet", name) for name in names)
    return folder / "metadata" if has_arrays and has_tables else None


def find_precomputed_vectors(
    table: Location, rows: Sequence[Mapping[str, Any]]
) -> dict[str, dict[str, Any]]:
    """Return the options of a `precomputed` encoder, by a name for it, for each set of vectors."""
    if table.parent.name == "metadata" and CLIP_KEY in rows[0] and table.is_local:
        folders = (table.parent.parent / name for name in ("img_emb", "text_emb"))
        keys = {"keys": table.parent, "key_column": CLIP_KEY}
        if found := {f.name: {"files": f, **keys} for f in folders if f.is_dir()}:
            return found
    columns = (name for name in rows[0] if _holds_vectors(name, [r.get(name) for r in rows[:50]]))
    return {re.sub(r"[^A-Za-z0-9_]", "_", name): {"column": name} for name in columns}


def _holds_vectors(name: str, cells: Sequence[Any]) -> bool:
    """Guess whether a source column holds embeddings.

    Lists of integers are taken for token ids or labels, and short lists for boxes or points.
    """
    lists = [_numbers(cell) for cell in cells if cell not in (None, "", [])]
    width = len(lists[0]) if lists else 0
    is_wide = width >= (_NARROWEST if _VECTOR_NAME.fullmatch(name) else _WIDE)
    has_one_width = 10 * sum(len(found) == width for found in lists) >= 9 * len(lists)
    return is_wide and has_one_width and any(isinstance(n, float) for own in lists for n in own)


def _numbers(cell: Any) -> list[Any]:
    if isinstance(cell, str) and _PRINTED.fullmatch(cell):
        return [0.5 if "." in word else 0 for word in re.findall(r"[^\s,\[\]]+", cell)]
    return cell if isinstance(cell, list) and all(isinstance(n, int | float) for n in cell) else []
