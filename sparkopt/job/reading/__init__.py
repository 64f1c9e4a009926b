"""Files and catalog tables as typed DataFrames. docs/files.md describes the rules."""

from sparkopt.job.reading.names import match_column
from sparkopt.job.reading.options import ReadOptions
from sparkopt.job.reading.table import Table, read_table

__all__ = ["ReadOptions", "Table", "match_column", "read_table"]
