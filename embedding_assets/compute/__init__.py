"""Devices, batches and threads. Nothing here changes a value that is stored."""
