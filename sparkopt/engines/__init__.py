"""The ways to move tensors between Spark tasks. Engines run rounds, and know no algorithm."""
