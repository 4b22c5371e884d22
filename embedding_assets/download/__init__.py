"""Downloads the images and videos that a table names by their URLs."""
