"""Cuts long texts into chunks: passages that fit a model's token limit."""
