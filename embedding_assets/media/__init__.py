"""The kinds of media that a field can hold. Stages use them only through the `Media` interface."""

from embedding_assets.media.base import Media
from embedding_assets.media.image import ImageMedia
from embedding_assets.media.video import VideoMedia

MEDIA: dict[str, Media] = {"image": ImageMedia(), "video": VideoMedia()}
"""The media kind for each field modality. Text has none, because the manifest holds the texts."""
