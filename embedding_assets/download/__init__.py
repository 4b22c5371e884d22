"""Fetching the images that a table names by their web addresses."""
