"""The model that all workers agree on between two rounds."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

from torch import Tensor

from sparkopt.worker.layout import Layout
from sparkopt.worker.summary import Summary

if TYPE_CHECKING:
    from sparkopt.worker.replica import Replica


@dataclass
class GlobalModel:
    """The rdd engine holds it on the driver. On the barrier engine each worker has a copy."""

    weights: Tensor  # the flat vector
    buffers: dict[str, Tensor]
    loss_scale: float = 1.0

    @classmethod
    def of(cls, tensors: dict[str, Tensor], layout: Layout) -> Self:
        buffers = {name: t.clone() for name, t in tensors.items() if name not in layout.shapes}
        return cls(layout.flatten(tensors), buffers)

    def tensors(self, layout: Layout) -> dict[str, Tensor]:
        """A copy of the trained parameters and the buffers, by name."""
        return {name: t.clone() for name, t in (layout.views(self.weights) | self.buffers).items()}

    def for_replicas(self) -> Self:
        """The part that a replica's phase reads, for an engine that has to send it."""
        return self

    def beside(self, replica: "Replica") -> Self:
        """The copy for a worker that keeps `replica` for good, and may share its memory."""
        replica.load(self)
        buffers = {name: buffer.to(replica.device) for name, buffer in self.buffers.items()}
        return replace(self, weights=replica.weights, buffers=buffers)

    def absorb(self, summary: Summary) -> None:
        """Move the buffers to their mean over the workers."""
        summary.move(list(self.buffers.values()))
