"""Listing the source, and giving each sample its shard."""
