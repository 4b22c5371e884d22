"""Devices, batching, the inference loop and processes. No option here makes stored values stale."""
