"""K-FAC in one process or a process group.

Martens and Grosse, arXiv:1503.05671; Grosse and Martens, arXiv:1602.01407; Pauloski et al.,
arXiv:2007.00784.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import fields
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from sparkopt.comm.process_groups import GroupHandle, keyed_sums, shared_sums
from sparkopt.optim.checks import require_integer
from sparkopt.optim.kfac.curvature import Curvature, kl_scale
from sparkopt.optim.kfac.layers import FactorKey, assign_factors, find_layers
from sparkopt.optim.kfac.options import Options
from sparkopt.optim.kfac.recorder import Recorder
from sparkopt.optim.precision import wide_copy

logger = logging.getLogger("sparkopt")

_GROUP_OPTIONS = [field.name for field in fields(Options) if field.name not in ("step", "epoch")]


class KFAC(Optimizer):
    """Rewrites the gradients of Linear and Conv2d layers with Kronecker-factored curvature.

    It moves no weights: call `step` after the gradients are averaged and before the real
    optimizer's step. In a process group, every rank must call it.

    Args:
        lr: The real optimizer's rate, which enters only the KL clip. `Trainer` keeps it current.
        method: "eigen" damps the product of the factors; "inverse" damps each of them.
        factor_decay: The weight of the old value in the running factors.
        kl_clip: The bound on lr²·Σ⟨V, M⟩, met by scaling all the preconditioned gradients.
        fac_update_freq: Steps between updates of the factors.
        kfac_update_freq: Steps between decompositions.
        batch_averaged: Whether the loss is a mean over the local batch, rather than a sum.
        diag_blocks: Keep only this many diagonal blocks of a convolution's factors.
        diag_warmup: The epoch from which `diag_blocks` applies.
        distribute_layer_factors: Let a layer's two factors go to different workers. None means
            only when there are more workers than layers.
        hook_enabled: Whether passes are recorded. It is also an attribute, to set at any time.
        sparse: Send only the largest `sparse_ratio` of each factor, and carry the rest over.
        exclude_parts: Phases to skip, for profiling only.
        gradient_clip: None for the KL clip, or "agc" for adaptive gradient clipping.
        factor_init: Start the running factors from the "identity", from the "first_batch", or
            "damped": from the first batch plus a tenth of the identity.
        max_factor_size: A layer with a wider factor keeps its raw gradient.
        process_group: The workers. None means the default group, if there is one.

    Example:
        The first input is ten times larger, so its weight should move ten times less, not more.

        >>> model = nn.Linear(2, 1, bias=False)
        >>> kfac = KFAC(model, damping=1e-6, kl_clip=1, factor_init="first_batch")
        >>> model(torch.tensor([[10.0, 0.0], [0.0, 1.0]])).mean().backward()
        >>> model.weight.grad
        tensor([[5.0000, 0.5000]])
        >>> kfac.step()
        >>> model.weight.grad
        tensor([[0.1000, 1.0000]])
    """

    def __init__(
        self,
        model: nn.Module,
        lr: float = 0.1,
        *,
        method: str = "eigen",
        factor_decay: float = 0.95,
        damping: float = 0.03,
        kl_clip: float = 0.001,
        fac_update_freq: int = 10,
        kfac_update_freq: int = 100,
        batch_averaged: bool = True,
        diag_blocks: int = 1,
        diag_warmup: int = 0,
        distribute_layer_factors: bool | None = None,
        hook_enabled: bool = True,
        sparse: bool = False,
        sparse_ratio: float = 0.01,
        exclude_parts: str = "",
        gradient_clip: str | None = None,
        factor_init: str = "damped",
        max_factor_size: int = 8192,
        process_group: Any = None,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise ValueError(f"KFAC takes the model itself, not a {type(model).__name__}")
        require_integer("max_factor_size", max_factor_size, 1)
        given = locals()
        defaults = {name: given[name] for name in _GROUP_OPTIONS}
        Options(**defaults).check()

        self.layers, left_out = find_layers(model, max_factor_size)
        listed = ", ".join(f"{name or 'the model'} ({why})" for name, why in left_out.items())
        if not self.layers:
            raise ValueError(
                f"KFAC found no Linear or Conv2d to precondition; left out: {listed or 'none'}"
            )
        if left_out:
            logger.warning("K-FAC leaves these layers their raw gradient: %s", listed)

        super().__init__(model.parameters(), defaults)
        self.model = model
        self.steps = 0
        self.curvature = Curvature(self.layers)
        self.recorder = Recorder(model, self.layers, when=self._should_record)
        self._group = GroupHandle(process_group)

    @property
    def hook_enabled(self) -> bool:
        return self.param_groups[0]["hook_enabled"]

    @hook_enabled.setter
    def hook_enabled(self, enabled: bool) -> None:
        self.param_groups[0]["hook_enabled"] = enabled

    def options(self, epoch: int | None = None) -> Options:
        """The hyper-parameters of the coming step."""
        group = self.param_groups[0]
        return Options(
            **{name: group[name] for name in _GROUP_OPTIONS}, step=self.steps, epoch=epoch
        )

    def step(  # type: ignore[override]
        self, epoch: int | None = None, *, closure: Callable[[], Any] | None = None
    ) -> Any:
        """Rewrite the gradients in place. `epoch`, from 0, matters only to `diag_warmup`."""
        if epoch is not None:
            require_integer("epoch", epoch, 0)
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        options = self.options(epoch)
        with torch.no_grad():
            self._update_factors(options)
            if options.decomposes:
                self._decompose(options)
            self._rewrite_gradients(options)
        self.steps += 1
        return loss

    @contextmanager
    def detached(self) -> Iterator[None]:
        """Take the hooks off for a `with` block, to pickle, script or export a clean model."""
        was_attached = self.recorder.attached
        self.recorder.remove()
        try:
            yield
        finally:
            if was_attached:
                self.recorder.attach()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if self.param_groups:
            raise ValueError("KFAC has one group, for its whole model: add groups to the optimizer")
        super().add_param_group(param_group)

    def state_dict(self) -> dict[str, Any]:
        """The options, step count, factors, decompositions and this rank's sparse residuals."""
        return {
            **super().state_dict(),
            "steps": self.steps,
            "factors": dict(self.curvature.factors),
            "decompositions": dict(self.curvature.decompositions),
            "residuals": dict(self.recorder.residuals),
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if "factors" not in state_dict:
            raise ValueError("this state_dict has no factors, so KFAC did not write it")
        names = ("factors", "decompositions", "residuals")
        factors, decompositions, residuals = (self._restored(state_dict[name]) for name in names)
        super().load_state_dict(state_dict)
        self.steps = state_dict["steps"]
        self.curvature.factors, self.curvature.decompositions = factors, decompositions
        self.recorder.residuals = residuals

    def __getstate__(self) -> dict[str, Any]:
        kept = ("model", "layers", "steps", "curvature", "_group")
        recorded = ("enabled", "gradient_scale", "residuals")
        return {
            **super().__getstate__(),
            **{name: getattr(self, name) for name in kept},
            "recorder": {name: getattr(self.recorder, name) for name in recorded},
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "recorder" in state:  # torch's load_state_dict also calls this, without a recorder
            self.recorder = Recorder(self.model, self.layers, when=self._should_record)
            vars(self.recorder).update(state["recorder"])

    def _should_record(self) -> bool:
        return self.options().updates_factors

    def _update_factors(self, options: Options) -> None:
        totals = self.recorder.drain(options)
        # Not `updates_factors`: every rank must join the sum, even one whose hooks are off.
        if options.step % options.fac_update_freq or options.skips("ComputeFactor"):
            return
        group = self._group.get()
        if group is not None and not options.skips("CommunicateFactor"):
            totals = shared_sums(group, totals, self._device())
        self.curvature.fold(totals, options)

    def _decompose(self, options: Options) -> None:
        group = self._group.get()
        rank, workers = (0, 1) if group is None else (group.rank(), group.size())
        owners = assign_factors(self.layers, workers, options.distribute_layer_factors)
        fresh = self.curvature.decompose([key for key in owners if owners[key] == rank], options)
        if group is not None and not options.skips("CommunicateInverse"):
            fresh = keyed_sums(group, fresh, lambda key: range(workers), self._device())
        self.curvature.decompositions.update(fresh)

    def _rewrite_gradients(self, options: Options) -> None:
        weights = dict(self.model.named_parameters())
        raw = {name: param.grad for name, param in weights.items() if param.grad is not None}
        grads = dict(raw)
        products = self.curvature.precondition(weights, grads, options)
        scale = None
        if products:
            device = self._device()
            total = torch.stack([product.to(device) for product in products.values()]).sum()
            scale = kl_scale(options.lr**2 * total, options)
        for name, grad in grads.items():
            if grad is not raw[name]:
                # In place, because DistributedDataParallel's buckets may be views of it.
                raw[name].copy_(grad if scale is None else grad.mul_(scale.to(grad.device)))

    def _device(self) -> torch.device:
        return self.model.get_parameter(self.layers[0].weight).device

    def _restored(self, saved: dict[FactorKey, Tensor]) -> dict[FactorKey, Tensor]:
        """Copies of saved matrices, each on the device of its layer's weight."""
        layers = {key: layer for layer in self.layers for key in layer.factor_sizes}
        loaded = {}
        for key, matrix in saved.items():
            if key not in layers or matrix.shape[1] != layers[key].factor_sizes[key]:
                raise ValueError(f"the saved factor {key} does not fit this model")
            loaded[key] = wide_copy(matrix, like=self.model.get_parameter(layers[key].weight))
        return loaded
