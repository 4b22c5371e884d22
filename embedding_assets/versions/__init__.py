"""Reads, compares and tags the versions of a dataset. A version is what a completed run left."""
