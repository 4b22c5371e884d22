"""What a released version stored, and what programs written against it use."""
