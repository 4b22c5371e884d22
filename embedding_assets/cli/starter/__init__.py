"""`init`: look at a source, and write a pipeline file that runs on it as it is."""
