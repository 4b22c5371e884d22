"""Filters, the report and search."""
