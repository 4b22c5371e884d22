"""Basics for every layer: the sample, options, templates, digests, errors and the hub's client."""
