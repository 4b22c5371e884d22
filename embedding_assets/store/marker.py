"""The marker file that makes a folder a store, and the other stores that a pipeline may read."""

import json
from collections.abc import Iterable
from functools import cached_property
from typing import Any

from embedding_assets.core.errors import EmbeddingAssetsError, PipelineError
from embedding_assets.store import tables
from embedding_assets.store.locations import Location

FORMAT = 2
MARKER = "embedding-assets.json"


def encode_marker(pipeline: str) -> bytes:
    return json.dumps({"format": FORMAT, "pipeline": pipeline}).encode() + b"\n"


def owner_of(root: Location) -> str | None:
    """Return the name of the store's pipeline, or None if there is no store at `root`."""
    try:
        marker = json.loads((root / MARKER).read_bytes())
        version, owner = int(marker["format"]), str(marker["pipeline"])
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return None
    except NotADirectoryError:
        raise PipelineError(f"{root} is a file. Point `store:` at a folder.") from None
    if version > FORMAT:
        raise PipelineError(
            f"The store {root} has format {version}, and this release reads up to format "
            f"{FORMAT}. Upgrade embedding-assets."
        )
    return owner


class OtherStores:
    """The stores listed under `reuse:`. They are only read, never written."""

    def __init__(self, roots: Iterable[Location]) -> None:
        self._roots = list(roots)

    @cached_property
    def _problems(self) -> dict[Location, str]:
        def problem(root: Location) -> str:
            try:
                return "" if not root.is_file() and owner_of(root) else "There is no store there."
            except (EmbeddingAssetsError, OSError) as error:
                return str(error)

        return {root: problem(root) for root in self._roots}

    @property
    def usable(self) -> list[Location]:
        return [root for root, problem in self._problems.items() if not problem]

    def read_json(self, path: str) -> Any:
        """Return the JSON value at `path` in the first store that has it, or None."""
        values = (tables.read_json(root / path) for root in self.usable)
        return next((value for value in values if value is not None), None)

    def warnings(self) -> list[str]:
        return [
            f"Nothing is reused from {root}, so check `reuse:`. {problem}"
            for root, problem in self._problems.items()
            if problem
        ]
