"""The two ways to move tensors between Spark tasks. Engines transport, and name no optimizer."""
