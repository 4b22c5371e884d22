"""All the code that knows what earlier releases stored: their wrong values and older records."""
