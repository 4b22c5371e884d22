"""Loads and calls each kind of model. Importing any module here imports torch."""
