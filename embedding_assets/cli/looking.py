"""The `report` and `search` commands, which inspect a pipeline's results."""

import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from embedding_assets.cli.commands import (
    USUAL_FILE,
    File,
    FileOrNext,
    Json,
    app,
    file_and_words,
    load_pipeline,
)
from embedding_assets.cli.terminal import aligned, remark, say, say_json, shown, size


@app.command()
def report(
    file: File = USUAL_FILE,
    output: Annotated[Path, typer.Option("--output", "-o", help="The file to write.")] = Path(
        "report.html"
    ),
    thorough: Annotated[
        bool,
        typer.Option(
            "--thorough", help="Look for near copies across splits, however long it takes."
        ),
    ] = False,
) -> None:
    """Write one HTML file that shows what each filter kept and dropped. It works offline."""
    from embedding_assets.report import write_report

    output = output.expanduser().absolute()
    for warning in write_report(load_pipeline(file), output, thorough=thorough):
        remark(f"warning: {warning}")
    say(f"Wrote {shown(output)} ({size(output.stat().st_size)}). Open it in a browser.")


@app.command()
def search(
    first: FileOrNext = None,
    text: Annotated[
        str | None,
        typer.Argument(metavar="QUERY", help="A text, an image's path or a sample's key."),
    ] = None,
    key: Annotated[bool, typer.Option("--key", help="QUERY is the key of a sample.")] = False,
    everything: Annotated[bool, typer.Option("--all", help="Also find filtered samples.")] = False,
    image: Annotated[bool, typer.Option("--image", help="QUERY is the path of an image.")] = False,
    count: Annotated[int, typer.Option("-k", min=1, help="The number of results.")] = 10,
    column: Annotated[
        str | None,
        typer.Option(help="The encoder output to search, as encoder/field, if several fit."),
    ] = None,
    json: Json = False,
) -> None:
    """Find the kept samples whose vectors are nearest to a text, an image or another sample."""
    from embedding_assets.api.dataset import open_dataset

    file, [query] = file_and_words([first, text], "a query")
    with warnings.catch_warnings(record=True, action="always", category=UserWarning) as raised:
        data = open_dataset(file)
    for warning in raised:
        remark(f"warning: {warning.message}")
    if image:
        found = data.search(image=Path(query).expanduser(), k=count, column=column, all=everything)
    elif key:
        found = data.search(key=query, k=count, column=column, all=everything)
    else:
        if os.path.isfile(query):
            remark("Searching for that as a text. To search by the file, add --image.")
        found = data.search(query, k=count, column=column, all=everything)
    hits = found.to_dict("records")
    if json:
        say_json({"results": hits})
    elif hits:
        rows = [[f"{hit['score']:6.3f}", hit["key"], hit["status"], _match(hit)] for hit in hits]
        say("\n".join(aligned(rows)))
    else:
        remark("No kept sample has a vector in that output. `--all` covers filtered ones too.")


def _match(hit: Mapping[Any, Any]) -> str:
    """Return the start of a hit's text. A clip, whose span is in seconds, also gets its times."""
    is_clip = isinstance(hit.get("start"), float)
    times = f"{hit['start']:.1f} s to {hit['end']:.1f} s  " if is_clip else ""
    return times + " ".join(hit["text"].split())[:80]
