"""The stages of a pipeline, one for each asset. A stage names what it reads and builds a
partition."""
