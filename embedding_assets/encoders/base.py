"""What every encoder shares: its model, its precision, and the fingerprint of its values."""

from abc import abstractmethod
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from embedding_assets.compute.options import Compute
from embedding_assets.core.digests import bumped_versions, digest_of
from embedding_assets.core.errors import PipelineError
from embedding_assets.core.sample import Modality
from embedding_assets.encoders import checkpoints
from embedding_assets.encoders.checkpoints import Checkpoint
from embedding_assets.encoders.libraries import OPEN_CLIP_CONFIG
from embedding_assets.encoders.options import ModelOptions
from embedding_assets.encoders.traits import traits_of
from embedding_assets.images.preparation import Preparation
from embedding_assets.store.store import Store
from embedding_assets.video.sampling import Sampling

if TYPE_CHECKING:
    from embedding_assets.compute.device import Device
    from embedding_assets.compute.inference import Inference, Model


class Encoder(ModelOptions):
    """The base of every encoder: it describes a model's arrays, and finds and loads the model."""

    modality: ClassVar[Modality]
    code_version: ClassVar[int] = 1
    """Raised by hand when a change to the code changes the values."""
    slow_imports: ClassVar[tuple[str, ...]] = (
        "transformers.modeling_utils",
        "transformers.models.auto.modeling_auto",
        "transformers.models.auto.processing_auto",
    )
    """The modules that loading it needs. A server imports them while the source is scanned."""

    @property
    def skips_empty_text(self) -> bool:
        return getattr(self, "empty_text", None) == "skip"

    @property
    @abstractmethod
    def array_names(self) -> tuple[str, ...]:
        """The arrays of each item, the main one first."""

    @abstractmethod
    def elements(self, checkpoint: Checkpoint, characters: int) -> int:
        """About how many numbers one item has, without loading the model."""

    def has_known_size(self, checkpoint: Checkpoint) -> bool:
        """Whether `elements` follows from the model's settings, and is no guess."""
        return False

    @abstractmethod
    def _load(self, checkpoint: Checkpoint, device: "Device") -> "Model": ...

    def resolve(self, base: Path, store: Store | None) -> Checkpoint:
        open_clip = getattr(self, "library", None) == "open_clip" or None
        checkpoint = checkpoints.resolve(
            self.model, self.revision, self.folders(), base, store, open_clip
        )
        if not checkpoint.is_open_clip and not any(
            checkpoint.has(self.subfolder or "", n) for n in ("config.json", "modules.json")
        ):
            where = f"its subfolder {self.subfolder!r}" if self.subfolder else "its top folder"
            raise PipelineError(
                f"The model {self.model!r} has no config.json in {where}. Check `model:` and "
                "`subfolder:`; in a diffusers repository that is `text_encoder` or `vae`."
            )
        return checkpoint

    def fingerprint(self, checkpoint: Checkpoint) -> str:
        outside = "model", "revision", "fields", "trust_remote_code", "empty_text", "only"
        settings = self.settings(*outside, "query_prefix", "fix_text", "weights", "architecture")
        settings |= bumped_versions(pixels=self._pixels_version())
        settings |= {"weights": checkpoint.weights_digest} if checkpoint.weights else {}
        return digest_of(self.modality, self.code_version, checkpoint.identity, settings)[:16]

    def _pixels_version(self) -> int:
        """The code version of what prepares its images."""
        return 1

    def search_prefix(self, checkpoint: Checkpoint) -> str | None:
        """What to give `Model.prepare` for a search query. None is the stored texts' own prefix."""
        return None

    def load(self, checkpoint: Checkpoint, compute: Compute) -> "Inference":
        from embedding_assets.compute.device import Device
        from embedding_assets.compute.inference import Inference

        model = self._load_checked(checkpoint, Device.choose(compute.device, self.precision))
        model.info |= {
            "model": self.model,
            "commit": checkpoint.weights_digest or checkpoint.identity,
        }
        model.info |= {"bfloat16": True} if self.dtype == "bfloat16" else {}
        return Inference(model, self.dtype, compute.batch_size, model.info.get("sharing", "any"))

    def _load_checked(self, checkpoint: Checkpoint, device: "Device") -> "Model":
        """Load the model, and find out which inputs may share a batch unless it says so itself."""
        from embedding_assets.encoders.models.checks import safe_sharing
        from embedding_assets.encoders.models.loading import explained

        traits_of(self, checkpoint, keep=True)
        with explained(checkpoint):
            model = self._load(checkpoint, device)
            model.info["sharing"] = model.info.get("sharing") or safe_sharing(self.model, model)
        return model


class ImageEncoder(Encoder):
    """An encoder of pictures, which are images or the frames of videos."""

    modality: ClassVar[Modality] = "image"

    @abstractmethod
    def preparation(self, checkpoint: Checkpoint, *, may_import: bool = True) -> Preparation | None:
        """None only without `may_import`, while finding out would mean importing torch."""

    def sampling(self, checkpoint: Checkpoint, prepare: Preparation) -> Sampling | None:
        """Return how it takes a video whose frames `prepare` prepares. None if it takes images."""
        return None


def tower_settings(checkpoint: Checkpoint, subfolder: str | None, tower: str) -> dict[str, Any]:
    """The config as saved, which leaves out the architecture's defaults. It serves estimates."""
    if checkpoint.is_open_clip:
        config = checkpoint.read_json(subfolder or "", OPEN_CLIP_CONFIG)
        return {"dim": config.get("model_cfg", {}).get("embed_dim", 768)}
    config = checkpoint.read_json(checkpoint.backbone(subfolder), "config.json")
    return dict(config.get(f"{tower}_config") or config)


def width_of(settings: dict[str, Any]) -> int:
    names = ("hidden_size", "d_model", "dim", "n_embd", "num_features")
    return int(next((settings[name] for name in names if name in settings), 768))
