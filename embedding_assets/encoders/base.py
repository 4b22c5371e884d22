"""The base classes of encoders, which find and load a model and fingerprint its outputs."""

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
        """The names of the arrays stored for each item, with the main array first."""

    @abstractmethod
    def elements(self, checkpoint: Checkpoint, characters: int) -> int:
        """Estimate how many numbers are stored for one item, without loading the model."""

    def has_known_size(self, checkpoint: Checkpoint) -> bool:
        """Return whether `elements` follows from the model's settings, instead of being a guess."""
        return False

    @abstractmethod
    def _load(self, checkpoint: Checkpoint, device: "Device") -> "Model": ...

    def resolve(self, base: Path, store: Store | None) -> Checkpoint:
        """Find the model's files, on the hub or in a folder relative to `base`."""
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
        """Return a hash of the model, options and code version that determine the stored values."""
        outside = "model", "revision", "fields", "trust_remote_code", "empty_text", "only"
        settings = self.settings(*outside, "query_prefix", "fix_text", "weights", "architecture")
        settings |= bumped_versions(pixels=self._pixels_version())
        settings |= {"weights": checkpoint.weights_digest} if checkpoint.weights else {}
        return digest_of(self.modality, self.code_version, checkpoint.identity, settings)[:16]

    def _pixels_version(self) -> int:
        """Return the `code_version` of this encoder's image preprocessing."""
        return 1

    def search_prefix(self, checkpoint: Checkpoint) -> str | None:
        """Return the prefix to give `Model.prepare` for a search query. None means the same prefix
        as for the stored texts."""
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
        """Load the model, and test which inputs may share a batch unless the model declares it."""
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
        """Return the preprocessing that turns a picture into the model's input.

        Return None only if `may_import` is false and finding the answer would import torch.
        """

    def sampling(self, checkpoint: Checkpoint, prepare: Preparation) -> Sampling | None:
        """Return how frames are sampled from a video, or None for an encoder of still images.
        `prepare` is applied to each frame."""
        return None


def tower_settings(checkpoint: Checkpoint, subfolder: str | None, tower: str) -> dict[str, Any]:
    """Return the saved config of the text or vision tower. It lacks the architecture's defaults, so
    use it only for estimates."""
    if checkpoint.is_open_clip:
        config = checkpoint.read_json(subfolder or "", OPEN_CLIP_CONFIG)
        return {"dim": config.get("model_cfg", {}).get("embed_dim", 768)}
    config = checkpoint.read_json(checkpoint.backbone(subfolder), "config.json")
    return dict(config.get(f"{tower}_config") or config)


def width_of(settings: dict[str, Any]) -> int:
    """Return the hidden size that a config gives, or 768 as a guess."""
    names = ("hidden_size", "d_model", "dim", "n_embd", "num_features")
    return int(next((settings[name] for name in names if name in settings), 768))
