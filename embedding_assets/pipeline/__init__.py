"""The pipeline file: its options, loading it, and the recipes."""
