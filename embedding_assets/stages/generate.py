"""The `generated_texts/<name>` stage: a captioner writes a text for each image that needs one."""

from collections.abc import Iterator, Mapping, Sequence
from typing import cast

from embedding_assets.core.digests import digest_of
from embedding_assets.core.references import ColumnName
from embedding_assets.pipeline.spec import Spec
from embedding_assets.stages.embed import EmbedStage, Role
from embedding_assets.stages.gates import gates_without
from embedding_assets.store.decisions import Decision
from embedding_assets.store.fields import Field, GeneratedField, ItemRequest
from embedding_assets.store.reader import ShardReader


class GenerateStage(EmbedStage):
    """Runs one captioner on a shard, and stores the generated texts.

    It runs after the gates that read no generated text, and before every encoder.
    """

    field: GeneratedField

    def _role(self, spec: Spec) -> Role:
        field = self.field = spec.generated_fields[self.encoder]
        column = cast(ColumnName, field.column)
        self._needed = [name for name in spec.needed_texts if name not in spec.generated_texts]
        which = f"that has no `{field.fallback_for}`" if field.fallback_for else "that is admitted"
        return Role(
            f"generated_texts/{self.encoder}",
            f"`{self.options.model}` on `{column.field}`. One text for each sample {which}. Only "
            "texts whose image or prompt changed are generated.",
            [column],
            gates_without(spec.gates, spec.fields, spec.generated_texts),
            reads_rows=bool(field.origin.quoted),
        )

    def inputs(self, partition: str, upstream_versions: Sequence[str]) -> str:
        own = self.field.fallback_for, self._needed
        return digest_of(super().inputs(partition, upstream_versions), own)

    def version(self, partition: str, inputs: str) -> str | None:
        """Return the data version. It covers `fallback_for`, as the field also holds those
        texts."""
        version = super().version(partition, inputs)
        word = filter(None, [self.field.trigger_word])
        return version and digest_of(version, self.field.fallback_for, *word)

    def _field(self, shard: ShardReader, name: ColumnName) -> Field:
        return self.field.origin

    def _requests(
        self, shard: ShardReader, field: Field, decisions: Mapping[str, Decision] | None
    ) -> Iterator[ItemRequest]:
        undecodable = shard.undecodable(field.name)
        for request in field.requests(shard.samples.values()):
            sample = shard.samples[request.key]
            wanted = not decisions or decisions[request.key].keeps(field.name, request.number)
            usable = (
                all(sample.texts[name] for name in self._needed)
                and not any(ref.problem for ref in sample.images.values())
                and sample.images[field.file_field].digest not in undecodable
            )
            is_due = wanted and usable and not self.field.own_texts(sample)
            yield request if is_due else request._replace(skip=True)
