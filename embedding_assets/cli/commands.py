"""The commands that create, run and maintain a pipeline.

Each command imports what it needs, so that `--help` and mistakes are answered at once.
"""

import os
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from embedding_assets.cli.terminal import counted, remark, say, say_json, shown, size
from embedding_assets.core.errors import PipelineError

if TYPE_CHECKING:
    from embedding_assets.execution.graph import Graph
    from embedding_assets.pipeline.pipeline import Pipeline

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

USUAL_FILE = Path("pipeline.yaml")
File = Annotated[Path, typer.Argument(help="The pipeline file.")]
FileOrNext = Annotated[
    str | None,
    typer.Argument(metavar="[FILE]", help=f"The pipeline file. The default is {USUAL_FILE}."),
]
Json = Annotated[bool, typer.Option("--json", help="Print the result as one JSON object.")]


def _print_version(is_asked: bool) -> None:
    if is_asked:
        from importlib.metadata import version

        say(f"embedding-assets {version('embedding-assets')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option(
            "--version", help="Print the installed version.", callback=_print_version, is_eager=True
        ),
    ] = False,
) -> None:
    """Precompute embeddings, latents and filtered datasets, and recompute only what changes."""


def file_and_words(words: Sequence[str | None], needed: str = "") -> tuple[Path, list[str]]:
    """Divide a command's arguments into its pipeline file, which may be left out, and the rest.

    `needed` names the argument that must follow, if one must.
    """
    given = [word for word in words if word is not None]
    first = given[0] if given else ""
    is_file = first.lower().endswith((".yaml", ".yml")) or (not needed and os.path.isfile(first))
    has_file = len(given) == len(words) or is_file
    file, rest = (Path(first), given[1:]) if has_file else (USUAL_FILE, given)
    if needed and not rest:
        raise PipelineError(f"Give {needed}, after the pipeline file if that is not {USUAL_FILE}.")
    return file, rest


def load_pipeline(file: Path) -> "Pipeline":
    from embedding_assets.pipeline import loading

    return loading.load_pipeline(file)


def _graph(file: Path) -> "Graph":
    from embedding_assets.execution.graph import Graph

    return Graph(load_pipeline(file))


@app.command()
def demo(
    folder: Annotated[Path, typer.Argument(help="The folder to make it in.")] = Path("demo"),
) -> None:
    """Make a small dataset of photos, run a pipeline on it, and write its report."""
    from embedding_assets.cli.demo import write_demo
    from embedding_assets.report import write_report

    file = write_demo(folder)
    remark(f"The demo is in {shown(file.parent)}. Its first run downloads SigLIP (780 MB).")
    run(file)
    report = file.with_name("report.html")
    write_report(load_pipeline(file), report)
    quoted = shlex.quote(shown(file))
    say("\nNext:")
    say(f'  embedding-assets search {quoted} "a cat"')
    say(f"  embedding-assets ui {quoted}    # the graph, in Dagster")
    say(f"  embedding-assets run {quoted}   # after editing captions.csv: only that row")
    say(f"\nTo see what was kept and why, open the report in a browser: {shown(report)}")


@app.command()
def init(
    source: Annotated[
        str,
        typer.Argument(
            help="Images, videos, documents, tables, tars or HDF5 files. Give a path, or an "
            "address such as hf://datasets/owner/name."
        ),
    ],
    recipe: Annotated[
        str | None,
        typer.Option(
            help="A ready pipeline: sdxl, flux, sd3, lumina, wan, qwen_image, z_image, "
            "flux2_klein, musev, clip_text, factify, wit or yfcc."
        ),
    ] = None,
    images: Annotated[
        Path | None,
        typer.Option(help="The folder that holds the images or videos that a table names."),
    ] = None,
    output: Annotated[Path, typer.Option("--output", "-o", help="The file to write.")] = USUAL_FILE,
    key: Annotated[str | None, typer.Option(help="The source column that holds the keys.")] = None,
    image: Annotated[
        str | None, typer.Option(help="The source column of images, a path template, or `none`.")
    ] = None,
    text: Annotated[
        list[str] | None,
        typer.Option(help="A source column of captions, or `none`. You can give it several times."),
    ] = None,
    header: Annotated[
        bool | None, typer.Option(help="Whether a table's first line is a header.")
    ] = None,
    encoding: Annotated[
        str | None, typer.Option(help="The encoding of the texts, such as gbk.")
    ] = None,
    captioner: Annotated[
        str | None, typer.Option(help="A model to generate the captions that a folder lacks.")
    ] = None,
    trigger_word: Annotated[
        str | None, typer.Option(help="A word to put before every caption that lacks it.")
    ] = None,
    model: Annotated[
        str | None, typer.Option(help="The text model, for a source that has no images.")
    ] = None,
    kind: Annotated[
        str | None,
        typer.Option(
            help="What to read from a mixed folder: documents, folder (its images) or table."
        ),
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace the file if it exists.")] = False,
) -> None:
    """Look at your data, and write a pipeline file for it."""
    from embedding_assets.cli.starter.draft import draft
    from embedding_assets.cli.starter.inspection import Flags
    from embedding_assets.sources.listing import is_pattern

    def absolute(path: Path) -> Path:
        return Path(os.path.abspath(path.expanduser()))

    file, place = absolute(output), source if "://" in source else absolute(Path(source))
    if isinstance(place, Path) and not os.path.lexists(place) and not is_pattern(source):
        raise PipelineError(f"The source {source} was not found. Name a file, folder or pattern.")
    if file.exists() and not force:
        raise PipelineError(f"{output} exists. Name another file with `-o`, or pass `--force`.")
    if recipe and (header is not None or encoding):
        raise PipelineError(
            "With a recipe, set `header` and `encoding` under `source:` in the file that "
            "`init` writes."
        )
    flags = Flags(
        key,
        image,
        tuple(text or ()),
        images and absolute(images),
        header,
        encoding,
        model,
        kind,
        trigger_word,
    )
    made = draft(str(place), file, recipe, flags, captioner)
    file.parent.mkdir(parents=True, exist_ok=True)
    for name in made.other_files:
        if file.with_name(name).exists() and not force:
            raise PipelineError(f"{name} exists. Name another file with `-o`, or pass `--force`.")
    for name, content in {file.name: made.text, **made.other_files}.items():
        file.with_name(name).write_text(content, "utf-8")
    for message in made.messages:
        say(message)
    say(f"Wrote {output}. Next: embedding-assets run {shlex.quote(str(output))}")


@app.command()
def plan(file: File = USUAL_FILE, json: Json = False) -> None:
    """Show what a run would compute and why. It loads no model and changes nothing."""
    from embedding_assets.cli import results
    from embedding_assets.execution.plan import make_plan

    with _graph(file) as graph:
        made = make_plan(graph)
        for warning in made.warnings:
            remark(f"warning: {warning}")
        if json:
            say_json(results.plan_object(graph, made))
        else:
            say("\n".join(results.plan_lines(graph, made)))


@app.command()
def run(
    file: File = USUAL_FILE,
    shards: Annotated[
        str | None, typer.Option(help="Build only these shards, such as 3 or 0...9.")
    ] = None,
    device: Annotated[
        str | None,
        typer.Option(help="Where models run: auto, cpu, cuda, mps, or GPUs such as cuda:0,cuda:2."),
    ] = None,
    batch_size: Annotated[int | None, typer.Option(help="The number of items in a batch.")] = None,
    workers: Annotated[
        int | None, typer.Option(help="The number of worker processes, or of Ray actors.")
    ] = None,
    job_offset: Annotated[
        int | None,
        typer.Option(
            help="This job's number in a job array, from 0. The job builds only its own shards, "
            "and does not use Dagster."
        ),
    ] = None,
    job_count: Annotated[int | None, typer.Option(help="The number of jobs in the array.")] = None,
    retry_failed: Annotated[
        bool, typer.Option("--retry-failed", help="Try failed downloads and encoder errors again.")
    ] = False,
    timings: Annotated[
        bool, typer.Option("--timings", help="Also print where the time went, stage by stage.")
    ] = False,
    json: Json = False,
) -> None:
    """Compute what has changed, and update the exports."""
    from embedding_assets.cli import results
    from embedding_assets.cli.progress import RunProgress
    from embedding_assets.cli.running import bring_up_to_date, sigterm_as_ctrl_c
    from embedding_assets.execution.share import Share

    share = Share(shards, job_offset, job_count)
    pipeline = load_pipeline(file)
    compute = pipeline.spec.compute.overridden(
        device=device, batch_size=batch_size, workers=workers
    )
    with RunProgress() as progress, sigterm_as_ctrl_c():
        bring_up_to_date(pipeline, compute, share, progress, retry_failed)
    (remark if json else say)("\n".join(results.run_lines(pipeline, progress, timings=timings)))
    if json:
        say_json(results.run_object(pipeline, progress))


@app.command()
def ui(
    file: File = USUAL_FILE,
    port: Annotated[int, typer.Option(help="The port to listen on, at 127.0.0.1.")] = 3000,
) -> None:
    """Open the Dagster UI on the pipeline, with its schedule and sensor running."""
    from embedding_assets.orchestration.home import prepare_home
    from embedding_assets.pipeline.loading import PIPELINES_VARIABLE

    pipeline = load_pipeline(file)
    home = prepare_home(pipeline)
    environment = {
        **os.environ,
        "DAGSTER_HOME": str(home),
        PIPELINES_VARIABLE: str(pipeline.file),
        "PATH": os.pathsep.join([os.path.dirname(sys.executable), os.environ.get("PATH", "")]),
    }
    remark(
        f"Open http://127.0.0.1:{port} and materialise {pipeline.spec.name}/refresh. Ctrl-C stops."
    )
    os.chdir(home)  # Dagster would let a .env in the working folder override DAGSTER_HOME.
    arguments = ["dev", "-m", "embedding_assets.definitions", "-h", "127.0.0.1", "-p", str(port)]
    os.execve(sys.executable, [sys.executable, "-m", "dagster", *arguments], environment)


@app.command()
def verify(file: File = USUAL_FILE) -> None:
    """Check every stored and exported file. The next run rebuilds the damaged ones."""
    from embedding_assets.maintenance import verify as stage

    with _graph(file) as graph:
        result = stage.verify(graph)
    for path in result.damaged:
        say(f"missing or damaged: {shown(path)}")
    say(f"{counted(result.checked, 'file')} checked, {len(result.damaged):,} missing or damaged.")
    if result.damaged:
        say(f"To rebuild them: embedding-assets run {shlex.quote(str(file))}")
    for tag in result.broken_tags:
        say(
            f"The version {tag} has missing or damaged files. If a run does not rebuild them, "
            "restore them from a backup, or remove the tag with `tag --delete`."
        )
    if result.damaged or result.broken_tags:
        raise typer.Exit(1)


@app.command()
def gc(
    file: File = USUAL_FILE,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Only say what would be done.")
    ] = False,
) -> None:
    """Free the space that the store no longer needs, and erase the excluded samples."""
    from embedding_assets.maintenance.gc import collect

    with _graph(file) as graph:
        result = collect(graph, dry_run=dry_run)
    for verb, paths in (
        (("remove", result.removed), ("compact", result.compacted)) if dry_run else ()
    ):
        for path in paths:
            say(f"would {verb} {shown(path)}")
    if result.cleared:
        files = counted(len(result.cleared), "file")
        say(f"{'Would clear' if dry_run else 'Cleared'} the unused images from {files}.")
    for warning in result.erasure.warnings:
        remark(f"warning: {warning}")
    if erased := result.erasure.samples:
        what = counted(len(erased), "excluded sample")
        say(f"{'Would erase' if dry_run else 'Erased'} the content and arrays of {what}.")
    for number, count in result.erasure.versions.items():
        loses = "would lose" if dry_run else "has lost"
        say(f"Version {number} {loses} {counted(count, 'kept sample')} that way.")
    if result.ended:
        numbers = ", ".join(map(str, result.ended))
        say(f"{'Would remove' if dry_run else 'Removed'} the versions without a tag: {numbers}.")
    say(
        f"{'Would remove' if dry_run else 'Removed'} {counted(len(result.removed), 'file')} and "
        f"{'compact' if dry_run else 'compacted'} {len(result.compacted):,}, "
        f"freeing {'roughly ' if dry_run and result.compacted else ''}{size(result.freed_bytes)}."
    )
