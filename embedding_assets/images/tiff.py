"""Works around the TIFF layouts that Pillow would decode to noise."""

from typing import Any

from PIL.ExifTags import Base as Tag

_NATIVE = {"F;32BF": "F;32NF", "I;16BS": "I;16NS", "I;32BS": "I;32NS"}
_PACKBITS = 32773


def prepare(image: Any) -> None:
    """Correct how an opened TIFF is to be decoded."""
    tags = image.tag_v2
    plain = tags.get(Tag.BitsPerSample, (1,))[0] <= 8 and tags.get(Tag.PhotometricInterpretation)
    if tags.get(Tag.PlanarConfiguration) == 2 and not plain and not image.use_load_libtiff:
        # Pillow takes any plane for plain bytes. A compressed file it leaves to libtiff, which
        # reads the true tags for itself.
        tags[Tag.Compression] = _PACKBITS
        image._setup()
    if image.use_load_libtiff:  # It gives this machine's byte order, whatever the file's.
        layout, *rest = image.tile[0].args
        image.tile = [image.tile[0]._replace(args=(_NATIVE.get(layout, layout), *rest))]
