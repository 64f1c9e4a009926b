#!/bin/sh
# Spark's discovery script for NVIDIA GPUs. Prints {"name": "gpu", "addresses": ["0", "1"]}.
set -eu

indexes=$(nvidia-smi --query-gpu=index --format=csv,noheader)
addresses=""
for index in $indexes; do
    addresses="${addresses:+$addresses, }\"$index\""
done
printf '{"name": "gpu", "addresses": [%s]}\n' "$addresses"
