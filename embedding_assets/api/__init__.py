"""The Python API for reading results, searching them, and encoding new inputs."""
