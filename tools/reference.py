"""Writes docs/reference and the JSON Schema from the code. Run it with `make reference`."""

import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import typer.main

from embedding_assets.cli import looking, versions  # noqa: F401 - they add commands to `app`.
from embedding_assets.cli.commands import app
from embedding_assets.core.options import Options
from embedding_assets.pipeline.spec import Spec
from tools.schema import KINDS, SchemaBuilder, description_of, is_required, options_of, summary_of

ROOT = Path(__file__).parents[1]
_NOTICE = "<!-- `make reference` writes this page from the code. Do not edit it. -->"
_PAGES = {
    "sources": ["source"],
    "encoders": ["text_embeddings", "image_embeddings", "video_embeddings", "generated_texts"],
    "filters": ["filters"],
    "exports": ["exports"],
}
_INTRODUCTIONS = {
    "pipeline": "These are the keys of a pipeline file. [The pipeline file](../pipeline.md) shows "
    "a whole one, and [Concepts](../concepts.md) defines the terms. Paths start at the file.",
    "sources": "`source` has a `kind`, and that kind's options. [Inputs](../inputs.md) and "
    "[Tables](../tables.md) explain how each kind reads your files.",
    "encoders": "Each entry under these sections has a name of your choice, and the options of its "
    "`kind`. The default kind is `transformers`. [Encoders](../encoders.md) explains them.",
    "filters": "Each entry under `filters` has a `kind`, and that kind's options. "
    "[Filters](../curation.md) says in which order they run.",
    "exports": "Each entry under `exports` has a name of your choice, a `kind`, and that kind's "
    "options. [Exports](../exports.md) says what the files hold.",
    "commands": "Each command is run as `embedding-assets COMMAND`. Its pipeline file is "
    "`pipeline.yaml` unless you name another. [Command line and Python](../usage.md) has the exit "
    "statuses and the JSON.",
}


def _table(header: list[str], rows: Iterable[list[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(cell.replace('|', '&#124;') for cell in r)} |" for r in lines)


def _written(value: object) -> str:
    """Return a value as a pipeline file has it."""
    return f"`{value if isinstance(value, str) else json.dumps(value)}`"


def _parts(hint: Any) -> Iterator[Any]:
    yield hint
    for inner in get_args(hint) if get_origin(hint) is not Literal else ():
        yield from _parts(inner)


def _rows(options: type[Options], links: Mapping[object, str]) -> list[list[str]]:
    """Return the name, the meaning and the default of each option."""
    rows = []
    for name, field in options_of(options).items():
        meaning, parts = description_of(options, name), list(_parts(field.annotation))
        choices = [_written(c) for p in parts if get_origin(p) is Literal for c in get_args(p)]
        if not all(choice in meaning for choice in choices):
            meaning += f" The choices are {', '.join(choices[:-1])} and {choices[-1]}."
        link = next((to for part in parts for target, to in links.items() if part is target), None)
        link = links.get(name) or link if options is Spec else link
        default = field.default
        shown = (
            _written(default) if isinstance(default, str | int | float) and default != "" else ""
        )
        shown = "required" if is_required(options, name) else shown
        option = f"`{field.alias or name}`"
        rows.append([f"[{option}]({link})" if link else option, meaning, shown])
    return rows


def _section(title: str, summary: str, rows: list[list[str]]) -> list[str]:
    return [f"## {title}", summary, *[_table(["Option", "Meaning", "Default"], rows)] * bool(rows)]


def _kinds_page(page: str, links: Mapping[object, str]) -> Iterator[str]:
    """The options that all kinds of a section share are listed once, before the kinds."""
    for section in _PAGES[page]:
        rows = {kind: _rows(options, links) for kind, options in KINDS[section].items()}
        first, *others = rows.values()
        shared = [row for row in first if others and all(row in own for own in others)]
        if shared:
            yield from _section(f"`{section}`", "Every kind takes these options.", shared)
        for kind, options in KINDS[section].items():
            title = f"`{section}`: `{kind}`" if len(_PAGES[page]) > 1 else f"`{kind}`"
            yield from _section(
                title, summary_of(options), [r for r in rows[kind] if r not in shared]
            )


def _commands_page() -> Iterator[str]:
    for name, command in typer.main.get_command(app).commands.items():  # type: ignore[attr-defined]
        rows = []
        for parameter in command.params:
            if not parameter.help:
                raise LookupError(f"`{name}`: {parameter.name} has no description. Set `help`.")
            flags = [*parameter.opts, *parameter.secondary_opts]
            names = flags if flags[0][0] == "-" else [parameter.metavar or parameter.name.upper()]
            rows.append([", ".join(f"`{one}`" for one in names), parameter.help])
        yield from (f"## `{name}`", command.help, _table(["Argument", "Meaning"], rows))


def _nested_classes(options: type[Options]) -> Iterator[tuple[str, type[Options]]]:
    """Yield the options that have options of their own, such as `transform`, at any depth."""
    for name, field in options_of(options).items():
        if options is Spec and name in KINDS:
            for kind in KINDS[name].values():
                yield from _nested_classes(kind)
            continue
        for part in _parts(field.annotation):
            if get_origin(part) is None and isinstance(part, type) and issubclass(part, Options):
                yield name, part
                yield from _nested_classes(part)


def generated_files() -> dict[Path, str]:
    """Return the content of every generated file."""
    titles: dict[type[Options], str] = {}
    for name, options in _nested_classes(Spec):
        title = f"`{name}`" + " of a VAE" * (f"`{name}`" in titles.values())
        titles.setdefault(options, title + " of a CSV export" * (name == "columns"))
    links: dict[object, str] = {s: f"{page}.md" for page, own in _PAGES.items() for s in own}
    for options, title in titles.items():
        links[options] = "pipeline.md#" + title.replace("`", "").replace(" ", "-").lower()
    titles = {Spec: "Top level"} | titles
    pages = {
        "pipeline": [
            block
            for options, title in titles.items()
            for block in _section(title, summary_of(options), _rows(options, links))
        ],
        **{page: list(_kinds_page(page, links)) for page in _PAGES},
        "commands": list(_commands_page()),
    }
    files = {
        ROOT / f"docs/reference/{page}.md": "\n\n".join(
            [f"# Reference: {page}", _NOTICE, _INTRODUCTIONS[page], *blocks]
        )
        for page, blocks in pages.items()
    }
    files[ROOT / "embedding_assets/pipeline/schema.json"] = json.dumps(SchemaBuilder().document())
    return {path: f"{text}\n" for path, text in files.items()}


if __name__ == "__main__":
    for path, text in generated_files().items():
        path.write_text(text, "utf-8")
