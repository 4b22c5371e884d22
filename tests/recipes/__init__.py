"""Each recipe, from its real layout to the files that its trainer reads."""
