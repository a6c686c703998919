"""Gets a model ready to run from a command line: opens it, and reads or makes up its inputs."""
