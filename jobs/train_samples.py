"""`make train`: the job on each sample recipe, in one application, so that Spark starts once."""

import sys

from sparkopt.job.cli import main
from sparkopt.job.session import spark_session

if __name__ == "__main__":
    with spark_session():
        for recipe in ("sample-lars", "sample-bmuf"):
            arguments = [f"conf/{recipe}.toml", "--output", f"runs/{recipe}", "--overwrite"]
            if status := main(["train", *arguments]):
                sys.exit(status)
