"""What is kept on disk: tables, segments, receipts and ledgers."""
