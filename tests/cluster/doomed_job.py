"""A job whose driver is killed: in its first run while training, in its second mid-checkpoint."""

import os
import signal
import sys
from pathlib import Path

import safetensors.torch
from pyspark.sql import SparkSession

from sparkopt import Callback
from sparkopt.storage.folders import Folder
from tests.cluster.test_recovery import train

folder, engine, mode = Path(sys.argv[1]), *sys.argv[2:]
attempt = len(list(folder.glob("attempt-*")))
(folder / f"attempt-{attempt}").touch()
write = Folder.write


class DieWhileTraining(Callback):
    def on_progress(self, progress):
        if attempt == 0 and progress.step >= 3:
            os.kill(os.getpid(), signal.SIGKILL)


def die_while_writing(self, name, content):
    content = content if isinstance(content, bytes) else b"".join(content)
    dying = attempt == 1 and name == "update.safetensors"
    write(self, name, content[: len(content) // 2] if dying else content)
    if dying:
        os.kill(os.getpid(), signal.SIGKILL)


Folder.write = die_while_writing
spark = SparkSession.builder.master("local[2]").config("spark.ui.enabled", "false").getOrCreate()
model, _ = train(
    spark, mode, engine=engine, checkpoint_dir=folder / "run", callbacks=[DieWhileTraining()]
)
safetensors.torch.save_file(model.state_dict(), folder / "weights.safetensors")
