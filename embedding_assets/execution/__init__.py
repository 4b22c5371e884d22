"""Finds what is stale and builds it, with or without Dagster."""
