"""The only code that imports Dagster, which launches, limits and records the work."""
