"""The names of `sparkopt.tables`, at the path where version 0.1 published them."""

from sparkopt.tables import ReadOptions, Table, match_column, read_table

__all__ = ["ReadOptions", "Table", "match_column", "read_table"]
