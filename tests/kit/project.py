"""A folder with a pipeline file, driven as a user would drive it."""

import contextlib
import io
import json
import subprocess
import sys
from typing import NamedTuple
from unittest import mock

import yaml

import embedding_assets
from embedding_assets.cli import main, results
from embedding_assets.cli.progress import RunProgress
from embedding_assets.execution.events import Notice
from embedding_assets.execution.graph import Graph
from embedding_assets.execution.scheduler import Scheduler
from embedding_assets.pipeline.loading import load_pipeline
from tests.kit.data import csv_text, jpeg


class Call(NamedTuple):
    status: int
    out: str
    err: str

    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)


def computed(result):
    """Per column, the rows that a run computed or a plan would."""
    return {name: column["computed"] for name, column in result["columns"].items()}


class Project:
    def __init__(self, root):
        self.root = root
        self.spec = {}
        root.mkdir(parents=True, exist_ok=True)

    @property
    def file(self):
        return self.root / "pipeline.yaml"

    def __truediv__(self, path):
        return self.root / path

    def write(self, path, content):
        (self.root / path).parent.mkdir(parents=True, exist_ok=True)
        (self.root / path).write_bytes(content.encode() if isinstance(content, str) else content)
        return self.root / path

    def configure(self, **sections):
        """Write the pipeline file from `spec`, with these top-level keys replaced."""
        self.spec = {"name": "photos", "store": "store", **self.spec, **sections}
        self.write("pipeline.yaml", yaml.safe_dump(self.spec, sort_keys=False))
        return self

    def graph(self):
        return Graph(load_pipeline(self.file))

    def run(self):
        """What `run --json` reports, and its `warnings`; without Dagster, so it is quick."""
        progress, warnings = RunProgress(), []

        def report(event):
            is_warning = isinstance(event, Notice) and not event.is_wait
            warnings.append(event.message) if is_warning else progress(event)

        with self.graph() as graph:
            scheduler = Scheduler(graph, report)
            scheduler.scan()
            scheduler.run()
            return results.run_object(graph.pipeline, progress) | {"warnings": warnings}

    def plan(self):
        return self.cli("plan", "pipeline.yaml", "--json").json()

    def cli(self, *arguments):
        """The command line, in this process, from the project's folder."""
        out, err = io.StringIO(), io.StringIO()
        with (
            contextlib.chdir(self.root),
            contextlib.redirect_stdout(out),
            contextlib.redirect_stderr(err),
            mock.patch.object(sys, "argv", ["embedding-assets", *map(str, arguments)]),
        ):
            try:
                main()
            except SystemExit as ending:
                return Call(ending.code or 0, out.getvalue(), err.getvalue())
        raise AssertionError("The command line did not exit.")

    def command(self, *arguments, module="embedding_assets", **options):
        """A command in a process of its own."""
        done = subprocess.run(
            [sys.executable, "-m", module, *map(str, arguments)],
            **{"cwd": self.root, "capture_output": True, "text": True, "timeout": 300, **options},
        )
        return Call(done.returncode, done.stdout, done.stderr)

    def data(self):
        return embedding_assets.open_dataset(self.file)

    def outcomes(self):
        """Each key's status and reason."""
        return {row.key: (row.status, row.reason) for row in self.data().table().itertuples()}


class Photos(Project):
    """A table of captioned photos, through a tiny CLIP and a tiny DINOv2, into tars."""

    def __init__(self, root, models, count=8, shard_size=3):
        super().__init__(root)
        self.rows = []
        self.added = 0
        self.add(count)
        self.configure(
            source={
                "kind": "table",
                "path": "photos.csv",
                "key": "id",
                "images": {"image": "img/{file}"},
                "texts": {"caption": "caption"},
            },
            shard_size=shard_size,
            text_embeddings={"clip_text": {"model": models.clip}},
            image_embeddings={"clip_image": {"model": models.clip}, "dino": {"model": models.dino}},
            filters=[
                {
                    "kind": "caption_similarity",
                    "image": "clip_image/image",
                    "text": "clip_text/caption",
                    "threshold": -1,
                }
            ],
            exports={
                "filtered_shards": {
                    "kind": "webdataset",
                    "path": "shards",
                    "arrays": {"dino.npy": "dino/image"},
                }
            },
        )

    def add(self, count, at=None):
        for number in range(self.added, self.added + count):
            key = f"{number:04d}"
            self.write(f"img/{key}.jpg", jpeg(number))
            row = {"id": key, "file": f"{key}.jpg", "caption": f"photo number {number}"}
            self.rows.insert(len(self.rows) if at is None else at, row)
        self.added += count
        self.save()

    def save(self):
        self.write("photos.csv", csv_text(self.rows))

    def edit_caption(self, key, caption):
        next(row for row in self.rows if row["id"] == key)["caption"] = caption
        self.save()
