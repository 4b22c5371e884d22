"""The kinds of media that a field can hold. A stage asks the kind, and knows none of them."""

from embedding_assets.media.base import Media
from embedding_assets.media.image import ImageMedia
from embedding_assets.media.video import VideoMedia

MEDIA: dict[str, Media] = {"image": ImageMedia(), "video": VideoMedia()}
"""By a field's modality. Text is not a medium: the manifest holds it."""
