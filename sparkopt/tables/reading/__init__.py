"""From a path or the name of a table to a typed DataFrame. `table.read_table` is the way in."""
