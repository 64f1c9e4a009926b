"""The command line: a config and a file in, a model folder and predictions out."""
