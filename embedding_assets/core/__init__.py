"""What every layer shares: the sample, options, templates, digests, errors and the hub."""
