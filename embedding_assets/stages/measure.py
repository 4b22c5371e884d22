"""The stage that measures images or videos for the filters `image_quality` and `motion`."""

from contextlib import closing

from embedding_assets.core.references import ColumnName
from embedding_assets.pipeline.spec import Spec
from embedding_assets.stages.base import BuildStats
from embedding_assets.stages.embed import EmbedStage, Role
from embedding_assets.stages.encoding import LATER_PART, Inputs, Sink
from embedding_assets.stages.shard import Shard
from embedding_assets.store.column_update import ColumnUpdate
from embedding_assets.store.columns import Column

_INFO = {"model": "", "commit": "measured"}


class MeasureStage(EmbedStage):
    """Stores the measurements of each image or video.

    No model runs, because preparing a picture gives its numbers. The stage follows the encoders,
    which have usually prepared the picture already when they decoded it.
    """

    uses_model = False
    formats = ("hdf5",)

    def _role(self, spec: Spec) -> Role:
        what = f"For each {self.options.modality}, its {', '.join(self.options.array_names)}."
        return super()._role(spec)._replace(description=f"{what} No model runs.")

    def column(self, name: ColumnName) -> Column:
        fingerprint = self._models.fingerprint(self.encoder)
        return Column(self.store.embeddings(name), fingerprint, (), self._erased)

    def _load(self, update: ColumnUpdate, stats: BuildStats) -> bool:
        return False

    def _encode(
        self, sink: Sink, inputs: Inputs, count: int, shard: Shard, stats: BuildStats
    ) -> None:
        done = 0
        with closing(inputs):
            for request, measured in inputs:
                if isinstance(measured, str):
                    sink.fail(request.digest, measured)
                else:
                    sink.extend([request.digest], [measured], [""], _INFO)
                sink.checkpoint()
                stats.progress(done := min(count, done + (LATER_PART not in request.digest)), count)
