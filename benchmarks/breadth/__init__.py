"""Every feature through every interface, on a wide range of inputs."""
