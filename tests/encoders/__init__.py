"""Every encoder option, against plain calls to the model libraries."""
