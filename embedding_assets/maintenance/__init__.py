"""Maintains a store: verifies it, frees space, erases excluded samples and exports versions."""
