"""What runs on a worker, whichever engine carries its tensors. Needs no Spark."""
