# Databricks notebook source
# MAGIC %md
# MAGIC # Tuning all the weights of a language model
# MAGIC With `shard_model=True`, each worker holds only its share of the weights, the gradients and
# MAGIC AdamW's state, and the driver holds none. This tunes distilgpt2 on a text file. It needs
# MAGIC `transformers` and torch 2.13, and downloads 350 MB of weights.
# MAGIC
# MAGIC Locally, run `python notebooks/full_tuning.py`. It has run only on local CPUs, never on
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

output = Path("runs/full_tuning")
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
from transformers import AutoModelForCausalLM, AutoTokenizer

name = "distilbert/distilgpt2"


def build():
    model = AutoModelForCausalLM.from_pretrained(name, use_cache=False)
    model.gradient_checkpointing_enable()  # so that activations take little memory too
    return model.train()  # a pretrained model loads with its dropout off


def make_optimizer(model):
    return torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)


# COMMAND ----------

# MAGIC %md
# MAGIC ## Training
# MAGIC Hugging Face's collator pads the tokens and makes the labels, so there is no label column,
# MAGIC and the model computes its own loss. The first `evaluate` measures the pretrained model.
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
    shard_model=True,
    clip_grad_norm=1.0,
)
untuned = trainer.evaluate(test)
result = trainer.fit(train, validation=test, max_steps=6, validate_every=3)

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
# MAGIC ## The model as files
# MAGIC `sparkopt export` joins the workers' shares, one tensor at a time, into a folder that
# MAGIC transformers loads. A model this small also fits on the driver, where it is scored again.

# COMMAND ----------

import subprocess

command = ["export", checkpoints, "--output", output / "model", "--overwrite"]
subprocess.run([sys.executable, "-m", "sparkopt", *command], check=True)

with torch.no_grad():
    loss = AutoModelForCausalLM.from_pretrained(output / "model")(**collate(test.collect())).loss
print(f"Perplexity of the exported model: {loss.exp():.1f}")
