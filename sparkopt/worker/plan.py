"""What the driver tells workers: a plan for the whole run, and the options of each step."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from sparkopt.optim.blocks import BlockFilter
from sparkopt.optim.kfac import Layer, Options
from sparkopt.optim.layerwise import LayerwiseOptimizer
from sparkopt.worker.blueprint import Blueprint, GroupOptions
from sparkopt.worker.layout import Layout

TALLY_KEY = ("", "tally")  # travels with the factors, to every worker


@dataclass(frozen=True)
class Step:
    number: int  # from 1, over the whole run
    rows: int  # of the global batch
    options: GroupOptions
    curvature: Options | None = None

    @property
    def posts_factors(self) -> bool:
        """Whether curvature goes to its owners, and comes back, before the update."""
        kfac = self.curvature
        return kfac is not None and (kfac.updates_factors or kfac.decomposes)


@dataclass(frozen=True)
class Plan:
    workers: int
    seed: int
    layout: Layout
    blueprint: Blueprint
    spans: tuple[slice, ...]  # what each worker updates: a shard, or everything
    clip_norm: float | None = None
    clip_value: float | None = None
    scales_loss: bool = False
    micro_batch_size: int | None = None
    device: str | None = None
    # Training in blocks of local steps, rather than synchronously.
    block_filter: BlockFilter | None = None
    averages_state: bool = False
    # Preconditioning.
    layers: tuple[Layer, ...] = ()
    factor_owners: dict[tuple[str, str], int] = field(default_factory=dict)
    keeps_residuals: bool = False

    @property
    def sharded(self) -> bool:
        return self.spans[0] != self.spans[-1]

    @property
    def reductions(self) -> int:
        """How many times one update needs totals over all shards."""
        layerwise = issubclass(self.blueprint.kind, LayerwiseOptimizer)
        return self.scales_loss + (self.clip_norm is not None) + bool(self.layers) + layerwise

    def factor_route(self, key: tuple[Any, ...]) -> list[int]:
        return list(range(self.workers)) if key == TALLY_KEY else [self.factor_owners[key[:2]]]

    def decomposition_route(self, key: tuple[Any, ...]) -> list[int]:
        return self._holders[key[0]]

    @cached_property
    def _holders(self) -> dict[str, list[int]]:
        held = [{piece.name for piece in self.layout.pieces(span)} for span in self.spans]
        return {
            layer.name: [worker for worker, names in enumerate(held) if layer.weight in names]
            for layer in self.layers
        }
