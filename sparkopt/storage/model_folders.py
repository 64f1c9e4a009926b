"""The names in the output folder of a training job."""

from sparkopt.storage.folders import Folder
from sparkopt.storage.replacement import Replacement

DESCRIPTION, WEIGHTS = "model.json", "model.safetensors"
SUMMARY, CURVES = "summary.json", "curves.png"
LOGS = {"metrics.jsonl": "history", "validations.jsonl": "validations", "steps.jsonl": "steps"}
FILES = (DESCRIPTION, WEIGHTS, SUMMARY, CURVES, *LOGS)
TENSORBOARD, UNFINISHED = "tensorboard", "unfinished"
RUN_MARK = "_sparkopt_run"


def model_replacement(folder: Folder) -> Replacement:
    return Replacement(folder, (*FILES, TENSORBOARD, UNFINISHED).__contains__)
