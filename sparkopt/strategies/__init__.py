"""What a step or a block does, written once for all engines. Needs no Spark."""
