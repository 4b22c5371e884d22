"""The versions of a dataset: what each completed run left, and how to read it again."""
