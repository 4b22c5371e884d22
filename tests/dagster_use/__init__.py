"""The pipeline as Dagster runs and shows it."""
