"""Scripts that generate files of this repository. They are not part of the installed package."""
