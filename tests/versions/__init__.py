"""Reuse by content, and versions."""
