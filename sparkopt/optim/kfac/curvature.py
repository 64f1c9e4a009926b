"""The running factors, their decompositions, and what they do to a gradient."""

import math
from collections.abc import Iterable, Mapping, MutableMapping
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from sparkopt.optim.kfac.layers import FactorKey, Layer
from sparkopt.optim.kfac.linalg import damped_inverse, densify, eigen_decompositions, to_floats
from sparkopt.optim.kfac.options import Options
from sparkopt.optim.precision import wide

# One batch leaves directions unseen, in which a step would be far too long. This bounds it until
# later batches have shown them.
_FIRST_DAMPING = 0.1


class Curvature:
    """K-FAC's state, apart from any model. A worker may hold only some of the keys.

    Tensors in `factors` and `decompositions` are replaced, never changed in place.
    """

    def __init__(self, layers: Iterable[Layer]) -> None:
        self.layers = tuple(layers)
        self.factors: dict[FactorKey, Tensor] = {}
        self.decompositions: dict[FactorKey, Tensor] = {}

    def fold(
        self, totals: Mapping[Any, Tensor], options: Options, gradient_factor_scale: float = 1.0
    ) -> None:
        """Update the running factors from the output of `Recorder.drain`, summed over the workers.

        Ĝ is multiplied by `gradient_factor_scale`. A batch factor that is not finite is skipped.
        """
        keys = [k for layer in self.layers for k in layer.factor_sizes if (*k, "sum") in totals]
        sums = {key: densify(totals[*key, "sum"]) for key in keys}
        scales = {"A": 1.0, "G": gradient_factor_scale}
        batches = [
            total * (scales[k[1]] / totals[*k, "rows"].to(total)) for k, total in sums.items()
        ]
        is_finite = map(math.isfinite, to_floats(batch.sum() for batch in batches))
        for key, batch in compress(zip(keys, batches, strict=True), is_finite):
            running = self.factors.get(key)
            if running is None and options.factor_init == "identity":
                running = torch.eye(len(batch), dtype=batch.dtype, device=batch.device)
            if running is not None:
                batch.lerp_(running.to(batch), options.factor_decay)
            elif options.factor_init == "damped":
                batch.diagonal().add_(_FIRST_DAMPING)
            self.factors[key] = batch

    def decompose(self, keys: Iterable[FactorKey], options: Options) -> dict[FactorKey, Tensor]:
        """Fresh decompositions of those `keys` that have a factor. Stores nothing."""
        convolutions = {layer.name for layer in self.layers if layer.convolution}
        factors = {
            key: (self.factors[key], options.conv_blocks if key[0] in convolutions else 1)
            for key in filter(self.factors.__contains__, keys)
        }
        if options.method == "eigen":
            return dict(zip(factors, eigen_decompositions(list(factors.values())), strict=True))
        return {key: damped_inverse(*pair, options.damping) for key, pair in factors.items()}

    @torch.no_grad()
    def precondition(
        self, weights: Mapping[str, Tensor], grads: MutableMapping[str, Tensor], options: Options
    ) -> dict[str, Tensor]:
        """Replace each gradient M in `grads` by the preconditioned V, if its layer is decomposed.

        Returns ⟨V, M⟩ by layer, for `kl_scale`. With adaptive gradient clipping it returns none.
        """
        products = {}
        for layer in self.layers:
            if layer.weight not in grads or layer.factor_sizes.keys() - self.decompositions.keys():
                continue
            gradient = _gradient_matrix(layer, grads)
            with torch.autocast(gradient.device.type, enabled=False):
                solved = self._solve(layer, gradient, options)
            parts = {layer.weight: solved[:, : layer.inputs]}
            if options.gradient_clip == "agc":
                parts[layer.weight] = _clip_units(parts[layer.weight], weights[layer.weight])
            else:
                products[layer.name] = solved.reshape(-1).dot(gradient.reshape(-1))
                if layer.bias is not None and layer.bias in grads:
                    parts[layer.bias] = solved[:, -1]
            for name, part in parts.items():
                grads[name] = part.to(grads[name].dtype).contiguous().view(grads[name].shape)
        return products

    def _solve(self, layer: Layer, gradient: Tensor, options: Options) -> Tensor:
        a, g = (self.decompositions[key].to(gradient) for key in layer.factor_sizes)
        if options.method == "inverse":
            return g @ gradient @ a
        rotated = g[:-1].T @ gradient @ a[:-1]
        rotated /= torch.outer(g[-1], a[-1]).add_(options.damping)
        return g[:-1] @ rotated @ a[:-1].T


def kl_scale(total: Tensor, options: Options) -> Tensor:
    """ν = min(1, sqrt(kl_clip / |total|)), where `total` is Σ lr²·⟨V, M⟩ over the layers."""
    if options.skips("CommunicateInverse"):
        return torch.ones_like(total)
    return (options.kl_clip / total.abs()).sqrt().clamp(max=1)


def _gradient_matrix(layer: Layer, grads: Mapping[str, Tensor]) -> Tensor:
    """M: the weight's gradient as outputs × inputs, with the bias's as a last column."""
    matrix = grads[layer.weight].reshape(layer.outputs, layer.inputs)
    if layer.bias is not None:
        bias = grads[layer.bias] if layer.bias in grads else matrix.new_zeros(layer.outputs)
        matrix = torch.cat([matrix, bias.reshape(-1, 1)], dim=1)
    return matrix.to(wide(matrix.dtype))


def _clip_units(update: Tensor, weight: Tensor) -> Tensor:
    """Adaptive gradient clipping (Brock et al., arXiv:2102.06171), with DeepFormer's units."""
    along = 1 if update.shape[0] > update.shape[1] else 0
    weight_norms = weight.reshape(update.shape).to(update).norm(dim=along, keepdim=True)
    limits = 0.02 * weight_norms.clamp(min=1e-3)
    return update * (limits / (update.norm(dim=along, keepdim=True) + 1e-6)).clamp(max=1)
