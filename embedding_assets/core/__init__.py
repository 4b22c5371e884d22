"""What every layer shares: the sample, options, templates, digests and errors."""
