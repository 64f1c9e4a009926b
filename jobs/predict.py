"""`sparkopt predict` for spark-submit, or for a Databricks Python task."""

import sys

from sparkopt.job.cli import main

# Databricks takes any SystemExit for a failure, even one with status 0.
if __name__ == "__main__" and (status := main(["predict", *sys.argv[1:]])):
    sys.exit(status)
