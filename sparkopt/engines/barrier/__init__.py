"""One barrier stage, whose workers stay for the whole attempt and exchange tensors directly."""

from sparkopt.engines.barrier.requirements import check_cluster

__all__ = ["check_cluster"]
