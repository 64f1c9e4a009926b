"""From the user's rows to a model's inputs, and from its outputs back to the user's labels."""
