"""Imports a private second copy of Pillow, whose settings are separate from the host program's.

Pillow's settings are module globals. Changing them even briefly would affect a trainer's threads.
"""

import sys
from importlib import import_module, util
from types import SimpleNamespace
from typing import TYPE_CHECKING

import PIL

__all__ = ["Image", "ImageFile", "UnidentifiedImageError"]

if TYPE_CHECKING:
    from PIL import Image, ImageFile, PngImagePlugin, UnidentifiedImageError
else:
    _spec = util.spec_from_file_location("_embedding_assets_pillow", PIL.__file__)
    _copy = sys.modules[_spec.name] = util.module_from_spec(_spec)
    _spec.loader.exec_module(_copy)
    import_module(f"{_spec.name}.Image").init()
    Image, ImageFile, PngImagePlugin = _copy.Image, _copy.ImageFile, _copy.PngImagePlugin
    UnidentifiedImageError = _copy.UnidentifiedImageError
    for _module in vars(_copy).values():
        # They warn of odd metadata, which the host's filters could turn into an error.
        if hasattr(_module, "warnings"):
            _module.warnings = SimpleNamespace(warn=lambda *_, **__: None)

Image.MAX_IMAGE_PIXELS = None  # `limits.max_image_pixels` takes its place.
PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY = 256 << 20  # For long XMP.
