"""Decodes images, and resizes and crops them to the pixels that a model takes."""
