"""Cutting long texts into passages that fit a model."""
