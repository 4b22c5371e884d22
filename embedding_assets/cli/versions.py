"""The commands `history`, `tag`, `diff`, `why` and `export`, which use versions, and `rename`."""

import json as json_module
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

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
from embedding_assets.cli.terminal import (
    aligned,
    changes_text,
    counted,
    remark,
    say,
    say_json,
    shown,
)
from embedding_assets.core.errors import PipelineError

if TYPE_CHECKING:
    from embedding_assets.versions.history import History

_MOST_KEYS, _MOST_CHARACTERS = 20, 2000
_SHOWN = ("number", "time", "tags", "counts", "changes", "models", "options")

VersionOption = Annotated[
    str | None,
    typer.Option("--version", help="A version's number or tag. The default is the latest."),
]


def _history(file: Path, *, takes_latest: bool = False) -> "History":
    from embedding_assets.versions.history import History
    from embedding_assets.versions.warnings import warnings_on_latest

    found = History(load_pipeline(file))
    for warning in warnings_on_latest(found) if takes_latest else ():
        remark(f"warning: {warning}")
    return found


@app.command()
def history(file: File = USUAL_FILE, json: Json = False) -> None:
    """List the dataset's versions. Every run that changes something records one."""

    found = _history(file)
    versions = [(v, found.other_file(v.file)) for v in list(found)[::-1] or [found.find()]]
    if json:
        rows = [
            {
                **{n: getattr(v, n) for n in _SHOWN},
                "erased": len(v.erased),
                "file": str(other or found.pipeline.file),
            }
            for v, other in versions
        ]
        say_json({"versions": rows})
        return
    lines = [
        [
            str(version.number),
            f"{version.time[:16].replace('T', ' ')} UTC",
            f"{version.counts['kept']:,} of {version.counts['samples']:,} kept"
            + f", {len(version.erased):,} erased since" * bool(version.erased),
            changes_text(version.changes),
            ", ".join(version.tags),
            f"by {shown(other)}" if other else "",
        ]
        for version, other in versions
    ]
    say("\n".join(aligned(lines)))


@app.command()
def tag(
    first: FileOrNext = None,
    word: Annotated[
        str | None, typer.Argument(metavar="NAME", help="The tag, such as paper-v1.")
    ] = None,
    version: VersionOption = None,
    delete: Annotated[bool, typer.Option("--delete", help="Remove the tag.")] = False,
) -> None:
    """Give a version a name, so that `gc` keeps it."""
    file, [name] = file_and_words([first, word], "the tag's name")
    if delete and version is not None:
        raise PipelineError("`--delete` finds the tag by its name. Leave out `--version`.")
    found = _history(file, takes_latest=version is None and not delete)
    with closing(found.store):
        if delete:
            say(f"Version {found.untag(name).number} no longer has the tag {name}.")
        else:
            tagged = found.tag(name, version)
            kept = counted(tagged.counts["kept"], "kept sample")
            say(f"Version {tagged.number}, with {kept}, has the tag {name}.")


@app.command()
def diff(
    given: FileOrNext = None,
    old: Annotated[
        str | None,
        typer.Argument(help="The older version. The default is the one before the latest."),
    ] = None,
    new: Annotated[
        str | None, typer.Argument(help="The newer version. The default is the latest.")
    ] = None,
    json: Json = False,
) -> None:
    """Show which kept samples were added, removed or changed between two versions, and why."""
    from embedding_assets.versions.diff import KINDS, Diff, changed_options

    file, versions = file_and_words([given, old, new])
    old, new = [*versions, None, None][:2]
    found = _history(file, takes_latest=new is None)
    second = found.find(new)
    if (first := found.before(second) if old is None else found.find(old)) is None:
        raise PipelineError(
            f"There is no version before {second.number} to compare it with. The next run that "
            "changes something records another."
        )
    keys: dict[str, list[str]] = {kind: [] for kind in KINDS}
    why = {}
    for change in Diff(found.store, first, second):
        keys[change.kind].append(change.key)
        why[change.key] = change.why
    keys = {kind: sorted(some) for kind, some in keys.items()}
    options = list(changed_options(first, second).values())
    if json:
        say_json(
            {"from": first.number, "to": second.number, **keys, "why": why, "options": options}
        )
        return
    counts = changes_text({kind: len(some) for kind, some in keys.items()})
    say("\n  ".join([f"Version {first.number} to {second.number}: {counts}.", *options]))
    for kind, some in keys.items():
        if some:
            rows = aligned([[key, why[key]] for key in some[:_MOST_KEYS]])
            more = len(some) - len(rows)
            rest = [f"  and {more:,} more, which --json lists."] if more else []
            say("\n".join([f"{kind.capitalize()}:", *rows, *rest]))


@app.command()
def why(
    first: FileOrNext = None,
    word: Annotated[str | None, typer.Argument(metavar="KEY", help="The sample's key.")] = None,
    version: VersionOption = None,
    json: Json = False,
) -> None:
    """Show one sample's row, scores and outcome, and the files that hold it."""
    from embedding_assets.versions.why import explain

    file, [key] = file_and_words([first, word], "a sample's key")
    found = explain(_history(file, takes_latest=version is None), key, version)
    say_json(found) if json else say("\n".join(_why_lines(found)))


def _quoted(text: str) -> str:
    """Quote a text, and cut a long document short. `--json` gives the whole text."""
    rest = len(text) - _MOST_CHARACTERS
    return repr(text[:_MOST_CHARACTERS]) + f" and {rest:,} more characters" * (rest > 0)


def _why_lines(found: dict[str, Any]) -> list[str]:

    def paths(files: list[str]) -> str:
        return ", ".join(f if "://" in f else shown(Path(f)) for f in files) or "none"

    outcome = found["status"] + (f" ({found['reason']})" if found["reason"] else "")
    where = f"version {found['version']}, shard {found['shard']}"
    if found["gone_since"]:
        first = f"gone since version {found['gone_since']}. It was {outcome} in {where}"
    else:
        first = f"{outcome} in {where}"
    rows = [["row", json_module.dumps(found["row"], ensure_ascii=False)]]
    rows += [["split", found["split"]]] if found["split"] else []
    for field, texts in found["texts"].items():
        marks = found["status"] == "kept"
        rows += [
            [field, _quoted(t["text"]) + " (dropped)" * (marks and not t["kept"])] for t in texts
        ]
        rows += [["", f"from {t['model']}, asked {t['prompt']!r}"] for t in texts if "model" in t]
    for field, image in found["images"].items():
        rows.append([field, f"{paths([image['file']])} {image['member']}"])
        rows += [["", f"redirected to {image['redirect']}"]] if "redirect" in image else []
    for entry in found["filters"]:
        scores = ", ".join("-" if s is None else f"{s:.4g}" for s in entry["scores"]) or "no score"
        rule = f"; keeps {entry['keeps']}" if entry["keeps"] else ""
        rows.append([entry["name"], scores + rule + "; dropped it" * entry["dropped"]])
    rows += [[name, paths(files)] for name, files in found["arrays"].items()]
    was = "was in " if found["gone_since"] else ""
    rows += [[name, was + paths(files)] for name, files in found["exports"].items()]
    return [f"{found['key']!r}: {first}.", *aligned(rows)]


@app.command()
def export(
    file: File = USUAL_FILE,
    *,
    to: Annotated[str, typer.Option(help="A new folder, or an s3:// address.", show_default=False)],
    version: VersionOption = None,
) -> None:
    """Write a version's exports again into a new folder. It runs no model."""
    from embedding_assets.maintenance.export_version import export_version
    from embedding_assets.store.locations import Locator

    if not to.strip():
        raise PipelineError("`--to` is empty. Give it a new folder.")
    found = _history(file, takes_latest=version is None)
    chosen = found.find(version)
    result = export_version(found, chosen, Locator(Path.cwd())(to.rstrip("/") or "/"))
    for folder, count in result.files.items():
        say(f"Version {chosen.number}: wrote {counted(count, 'file')} to {shown(folder)}.")
    for warning in filter(None, (chosen.erasure_warning(), *result.warnings)):
        remark(f"warning: {warning}")
    for key, image in result.left_out.items():
        remark(f"left out: {key!r}, whose image {shown(image)} has changed or gone")
    if result.left_out:
        remark(
            f"error: The exports with images lack {counted(len(result.left_out), 'sample')}. Put "
            "those images back in the source, and export again to a new folder."
        )
        raise typer.Exit(1)


@app.command()
def rename(file: File = USUAL_FILE) -> None:
    """Hand the store over to the pipeline's new name, after you change `name:`."""
    from embedding_assets.maintenance.gc import require_store
    from embedding_assets.store.marker import owner_of
    from embedding_assets.store.store import Store

    new = load_pipeline(file).store()
    with closing(Store(new.root, owner_of(new.root) or new.pipeline)) as store:
        require_store(store)
        with store.alone():
            store.write_marker(new.pipeline)
    if store.pipeline == new.pipeline:
        say(f"The store already belongs to {new.pipeline}. Change `name:` in {file} first.")
    else:
        say(
            f"The store of {store.pipeline} now belongs to {new.pipeline}. The next run records "
            "its shards in Dagster under that name, and computes nothing."
        )
