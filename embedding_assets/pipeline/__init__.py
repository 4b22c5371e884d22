"""Defines, loads and validates the pipeline file, and holds the recipes."""
