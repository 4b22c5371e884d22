"""Implements `init`, which inspects a source and writes a pipeline file that runs on it as is."""
