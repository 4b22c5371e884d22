"""Checks that the source has the columns and splits that the pipeline file names."""

from collections.abc import Callable, Iterable

from embedding_assets.core.errors import PipelineError, unknown
from embedding_assets.core.sample import Sample
from embedding_assets.pipeline.spec import Spec


def check_named_columns(spec: Spec, samples: Iterable[Sample], warn: Callable[[str], None]) -> None:
    """Raise if a named source column is missing, and warn if an export's split has no sample.

    Reading stops once every column and split has been seen, usually at the first row.
    """
    named, splits = spec.source_columns(), spec.splits
    by_column = splits if splits and splits.column is not None else None
    wanted = {e.split: name for name, e in spec.exports.items() if by_column and e.split}
    columns: set[str] = set()
    found: set[str] = set()
    usable = False
    for sample in samples if named else ():
        usable |= sample.status != "failed"
        columns.update(row := sample.row)
        found.add(by_column.of(sample.key, row) if by_column else "")
        if named.keys() <= columns and wanted.keys() <= found:
            return
    for column, option in named.items():
        if usable and column not in columns:
            raise PipelineError(f"{option}: {unknown('source column', column, sorted(columns))}")
    for split, name in wanted.items():
        if split not in found:
            warn(f"The export {name!r} is empty: {unknown('split', split, sorted(found - {''}))}")
