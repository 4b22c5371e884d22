"""Reading results from Python: the dataset, search, and encoding other inputs."""
