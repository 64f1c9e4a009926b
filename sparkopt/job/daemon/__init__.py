"""A folder for the executors' PYTHONPATH, so that they find its one module however we are run."""
