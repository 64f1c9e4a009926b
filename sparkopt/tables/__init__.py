"""Files and catalog tables as typed DataFrames, and those as a model's inputs.

`reading` turns a path into a table by the rules in docs/files.md. `preparation` turns a table or
plain text into features and labels; unlike this module, it imports pyspark.
"""

from sparkopt.tables.names import match_column
from sparkopt.tables.reading.options import ReadOptions
from sparkopt.tables.reading.table import Table, read_table

__all__ = ["ReadOptions", "Table", "match_column", "read_table"]
