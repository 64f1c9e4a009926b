# Databricks notebook source
# MAGIC %md
# MAGIC # LoRA on a text file
# MAGIC peft adds small adapters to distilgpt2, and only they are trained. Each worker builds the
# MAGIC model itself, so the driver never holds it, and a checkpoint has only the adapters. It needs
# MAGIC `transformers` and `peft`, and downloads 350 MB of weights.
# MAGIC
# MAGIC Locally, run `python notebooks/lora.py`. It has run only on local CPUs, never on
# MAGIC Databricks or a GPU. On Databricks, use an ML runtime in dedicated access mode with
# MAGIC autoscaling off, and install the wheel first:
# MAGIC `%pip install /Volumes/<catalog>/<schema>/<volume>/sparkopt-0.2.0-py3-none-any.whl`.

# COMMAND ----------

import os
import sys
from pathlib import Path

from pyspark.sql import SparkSession

if "spark" not in globals():  # a notebook brings its own session; a script starts one
    os.environ.setdefault("PYSPARK_PYTHON", sys.executable)
    settings = {"spark.log.level": "ERROR", "spark.ui.showConsoleProgress": "false"}
    spark = SparkSession.builder.master("local[2]").config(map=settings).getOrCreate()

output = Path("runs/lora")
output.mkdir(parents=True, exist_ok=True)

# COMMAND ----------

# MAGIC %md
# MAGIC ## The data
# MAGIC Each paragraph of the file is a row. Set `text_file` to a file of your own, or leave it to
# MAGIC train on the text of `help()`, which comes with Python. On a cluster, the file must be in a
# MAGIC place that the executors can read, such as a volume.

# COMMAND ----------

from pydoc_data.topics import topics

from pyspark.sql import functions as F

text_file = None

if text_file is None:
    text_file = (output / "help.txt").resolve()
    text_file.write_text("\n\n".join(topics.values()), encoding="utf-8")

paragraphs = spark.read.text(str(text_file), lineSep="\n\n").where("length(value) > 200").distinct()
train, held_out = paragraphs.cache().randomSplit([0.9, 0.1], seed=0)
test = held_out.orderBy(F.hash("value")).limit(24)  # few, since a CPU is slow to score them

# COMMAND ----------

# MAGIC %md
# MAGIC ## The model
# MAGIC `build` runs on the workers. For a model of many gigabytes, let `name` be a folder in a
# MAGIC volume, so that each node need not download it.

# COMMAND ----------

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

name = "distilbert/distilgpt2"


def build():
    base = AutoModelForCausalLM.from_pretrained(name)
    adapters = LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=32, fan_in_fan_out=True)
    return get_peft_model(base, adapters).train()  # a pretrained model loads with its dropout off


def make_optimizer(model):
    return torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=2e-3)


# COMMAND ----------

# MAGIC %md
# MAGIC ## Training
# MAGIC Hugging Face's collator pads the tokens and makes the labels, so there is no label column,
# MAGIC and the model computes its own loss. New adapters change nothing, so the first `evaluate`
# MAGIC measures the pretrained model.
# MAGIC
# MAGIC The result stays in `checkpoint_dir`, and later calls go on from it. Delete the folder to
# MAGIC start afresh, or to train on another file.

# COMMAND ----------

from transformers import DataCollatorForLanguageModeling

from sparkopt import Trainer

tokenizer = AutoTokenizer.from_pretrained(name)
tokenizer.pad_token = tokenizer.eos_token
collator = DataCollatorForLanguageModeling(tokenizer, mlm=False)


def collate(rows):
    return collator([tokenizer(row["value"], truncation=True, max_length=48) for row in rows])


checkpoints = output / "checkpoints"
trainer = Trainer(
    build,
    None,
    make_optimizer,
    features="value",
    label=None,
    collate_fn=collate,
    batch_size=8,
    checkpoint_dir=checkpoints,
    num_workers=2,
)
untuned = trainer.evaluate(test)
result = trainer.fit(train, validation=test, max_steps=12, validate_every=6)

# COMMAND ----------

# MAGIC %md
# MAGIC ## What it learned
# MAGIC The perplexity is that of paragraphs that were held out. In so few steps a model learns the
# MAGIC layout and the manner of a text, such as where its lines break, more than what it says.

# COMMAND ----------

import math

import pandas as pd

print(f"Perplexity of the untuned model: {math.exp(untuned['loss']):.1f}")
print(f"Perplexity of the tuned model: {math.exp(result.validations[-1]['val_loss']):.1f}")

steps = pd.DataFrame(result.steps)
validations = pd.DataFrame([{"step": 0, "val_loss": untuned["loss"]}, *result.validations])
axes = steps.plot(x="step", y="loss", title="Loss per token")
validations.plot(x="step", y="val_loss", marker="o", ax=axes)
axes.figure.savefig(output / "curves.png", dpi=120)

# COMMAND ----------

# MAGIC %md
# MAGIC ## The adapters as files
# MAGIC `sparkopt export` writes a folder that peft's `AutoPeftModelForCausalLM` loads.

# COMMAND ----------

import subprocess

command = ["export", checkpoints, "--output", output / "adapter", "--overwrite"]
subprocess.run([sys.executable, "-m", "sparkopt", *command], check=True)

megabytes = sum(file.stat().st_size for file in checkpoints.rglob("*") if file.is_file()) / 1e6
print(f"Size of all checkpoints: {megabytes:.1f} MB")
