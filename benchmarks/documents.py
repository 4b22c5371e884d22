"""Documents to a LanceDB table, against sentence-transformers with the same splitter."""

import json
import random
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks import data
from benchmarks.harness import Ours, Row, alternate, faster, process, require_close

_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
_THEIRS = """
import sys
from pathlib import Path
import lancedb, pyarrow as pa
from sentence_transformers import SentenceTransformer
from tokenizers import Tokenizer
from embedding_assets.chunks.options import Chunks
from embedding_assets.chunks.splitter import Splitter

folder, model = Path(sys.argv[1]), SentenceTransformer(sys.argv[2])
tokenizer = Tokenizer.from_str(model.tokenizer.backend_tokenizer.to_str())
splitter, rows = Splitter(Chunks(), tokenizer, [""], lower_case=False), []
for path in sorted((folder / "docs").iterdir()):
    text = path.read_text()
    for item, (start, end) in enumerate(splitter.spans(text)):
        rows.append(dict(key=path.name, item=item, passage=text[start:end], start=start, end=end))
vectors = model.encode([row["passage"] for row in rows])
column = pa.FixedSizeListArray.from_arrays(vectors.ravel(), vectors.shape[1])
table = pa.Table.from_pylist(rows).append_column("vector", column)
lancedb.connect(folder / "db").create_table("theirs", table, mode="overwrite")
"""


def _pipeline(folder: Path, count: int) -> Ours:
    export = {"kind": "lance", "path": "db/ours.lance", "per": "passage"}
    ours = Ours(
        folder,
        source={"kind": "documents", "path": "docs"},
        chunks={"passage": {"field": "text", "max_tokens": 256}},
        text_embeddings={"text": {"model": _MODEL}},
        exports={"index": export | {"arrays": {"vector": "text/passage"}}},
    )
    (folder / "docs").mkdir()
    for number in range(count):
        chance = random.Random(number)
        lengths = ([chance.randint(6, 25) for _ in range(chance.randint(1, 6))] for _ in range(16))
        paragraphs = (
            " ".join(f"{data.sentence(chance, n).capitalize()}." for n in own) for own in lengths
        )
        (folder / f"docs/{number:05d}.md").write_text("\n\n".join(paragraphs))
    return ours


def _first_run(ours: Ours) -> float:
    ours.clear()
    shutil.rmtree(ours.folder / "db/ours.lance", ignore_errors=True)
    return ours.command().seconds


def _theirs(ours: Ours) -> float:
    return process([sys.executable, "-c", _THEIRS, str(ours.folder), _MODEL]).seconds


def _after_edits(ours: Ours) -> float:
    """Put a sentence into the middle of one document in 100."""
    for path in (paths := sorted((ours.folder / "docs").iterdir())[::100]):
        first, _, rest = (text := path.read_text())[(half := len(text) // 2) :].partition(". ")
        path.write_text(f"{text[:half]}{first}. This sentence is new, {random.random()}. {rest}")
    usage = ours.command()
    if json.loads(usage.output)["columns"]["text/passage"]["computed"] != len(paths):
        raise SystemExit(f"The edits should have computed {len(paths)} documents: {usage.output}")
    return usage.seconds


def documents(folder: Path, count: int = 200) -> Iterator[Row]:
    """Whole processes. Start-up is taken out as the time of the same work on one document."""
    import lance

    many, one = _pipeline(folder / "many", count + 1), _pipeline(folder / "one", 1)

    def check() -> None:
        order = [("key", "ascending"), ("item", "ascending")]
        paths = (many.folder / f"db/{name}.lance" for name in ("ours", "theirs"))
        ours, theirs = (lance.dataset(path).to_table().sort_by(order) for path in paths)
        if any(not ours[name].equals(theirs[name]) for name in ("key", "passage", "start", "end")):
            raise SystemExit("The chunks differ.")
        require_close(ours["vector"].to_numpy(), theirs["vector"].to_numpy(), 1e-4)
        print(f"{len(ours):,} chunks", file=sys.stderr)

    runs = {
        "ours, one": lambda: _first_run(one),
        "theirs, one": lambda: _theirs(one),
        "ours": lambda: _first_run(many),
        "theirs": lambda: _theirs(many),
    }
    one.command("plan")  # It fetches the model's settings.
    _theirs(one)  # It fetches the weights.
    taken = alternate(runs, check)
    edits = {"one": lambda: _after_edits(one), "many": lambda: _after_edits(many)}
    edited = alternate(edits, lambda: None)
    ours, theirs = (taken[name] - taken[f"{name}, one"] for name in ("ours", "theirs"))
    yield faster("Documents to LanceDB", "sentence-transformers", count, ours, theirs, 1)
    again = edited["many"] - edited["one"]
    work = "A run after 1% of the documents changed"
    yield Row(work, "their first run", f"{again:.1f} s, {theirs:.1f} s", again / theirs, 0.05, True)
