"""Reads and writes the store's files: tables, segments, receipts and ledgers."""
