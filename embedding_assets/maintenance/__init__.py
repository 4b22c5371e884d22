"""Checking a store and freeing its space."""
