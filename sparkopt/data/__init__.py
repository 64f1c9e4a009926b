"""From a DataFrame to checked batches in an order that no cluster can change."""
