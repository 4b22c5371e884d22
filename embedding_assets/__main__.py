"""Runs the command line as `python -m embedding_assets`."""

from embedding_assets.cli import main

main()
