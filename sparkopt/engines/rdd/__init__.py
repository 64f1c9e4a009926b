"""BigDL's shape: short Spark jobs over state that is partitioned across the executors."""
