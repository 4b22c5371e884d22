"""Still images, as a kind of media."""

from embedding_assets.core.options import Limits
from embedding_assets.core.sample import Arrays
from embedding_assets.images.decode import Picture, reads_heic
from embedding_assets.images.pillow import Image
from embedding_assets.media.base import Media


class ImageMedia(Media):
    """Opens, probes and previews still images."""

    def rules(self, limits: Limits) -> tuple[object, ...]:
        return limits.max_image_pixels, reads_heic()

    def open(self, content: bytes, limits: Limits) -> Picture:
        return Picture(content, limits.max_image_pixels)

    def probe(self, opened: Picture, *, decode: bool) -> tuple[Arrays, str]:
        if decode and opened.tensor is None:
            opened.load()
        return opened.header(), "rotated" if opened.orientation != 1 else ""

    def preview(self, content: bytes, limits: Limits, side: int) -> Image.Image:
        image = self.open(content, limits).pixels("apply", "white", side)
        image.info.clear()  # Pillow would carry a comment of any length over.
        image.thumbnail((side, side))
        return image
