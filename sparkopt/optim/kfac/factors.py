"""The batch factors of one pass through a layer, and their sparse form.

With B examples and S output positions, a and δ have a row for each example and position, and
Â = aᵀa / (B·S²), Ĝ = B·S·δᵀδ. A Linear layer has S = 1, and every leading dimension counts in B.
"""

import math
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sparkopt.optim.kfac.layers import Layer
from sparkopt.optim.precision import wide

_PATCH_ELEMENTS = 1 << 21  # patches are many times the input's size, so they are made in pieces


def examples_and_positions(layer: Layer, output: Tensor) -> tuple[int, int]:
    if layer.convolution:
        return math.prod(output.shape[:-3]), math.prod(output.shape[-2:])
    return math.prod(output.shape[:-1]), 1


def input_products(layer: Layer, module: nn.Linear | nn.Conv2d, inputs: Tensor) -> Tensor:
    """aᵀa, where a ends in a column of ones if the layer has a bias."""
    inputs = inputs.to(wide(module.weight.dtype))
    pieces = _patches(module, inputs) if isinstance(module, nn.Conv2d) else [inputs]
    width = layer.inputs
    products = inputs.new_zeros(width + 1, width + 1)
    for piece in pieces:
        rows = piece.reshape(-1, width)
        products[:width, :width] += rows.T @ rows
        products[width, :width] += rows.sum(0)
        products[width, width] += len(rows)
    products[:width, width] = products[width, :width]
    return products if layer.bias else products[:width, :width].contiguous()


def gradient_products(layer: Layer, delta: Tensor) -> Tensor:
    """δᵀδ."""
    rows = (delta.movedim(-3, -1) if layer.convolution else delta).reshape(-1, layer.outputs)
    return rows.T @ rows


def sparsify(factor: Tensor, ratio: float) -> tuple[Tensor, Tensor]:
    """Split a symmetric matrix into a sparse upper triangle to send and a residual to keep.

    The diagonal is always sent, and the largest mirrored pairs make it up to ⌊ratio·d²⌋ entries.
    """
    size = len(factor)
    pairs = max(0, (int(ratio * size * size) - size) // 2)
    upper = torch.triu_indices(size, size, offset=1, device=factor.device)
    largest = factor[upper[0], upper[1]].abs().topk(pairs, sorted=False).indices
    diagonal = torch.arange(size, device=factor.device).expand(2, size)
    indices = torch.cat([diagonal, upper[:, largest]], dim=1)
    row, column = indices
    message = torch.sparse_coo_tensor(
        indices, factor[row, column], factor.shape, check_invariants=False
    )
    residual = factor.clone()
    residual[row, column] = residual[column, row] = 0
    return message.coalesce(), residual


def densify(message: Tensor) -> Tensor:
    """The symmetric matrix that a message, or a sum of messages, stands for."""
    if not message.is_sparse:
        return message
    upper = message.to_dense()
    return upper + upper.triu(1).T


def _patches(conv: nn.Conv2d, images: Tensor) -> Iterator[Tensor]:
    """Views shaped [examples, y, x, channel, kernel row, kernel column]."""
    spans = [
        gap * (size - 1) + 1 for gap, size in zip(conv.dilation, conv.kernel_size, strict=True)
    ]
    if isinstance(conv.padding, str):
        totals = [span - 1 if conv.padding == "same" else 0 for span in spans]
    else:
        totals = [2 * side for side in conv.padding]
    sides = [side for total in reversed(totals) for side in (total // 2, total - total // 2)]
    mode = "constant" if conv.padding_mode == "zeros" else conv.padding_mode
    padded = F.pad(images.reshape(-1, *images.shape[-3:]), sides, mode)
    windows = padded.unfold(2, spans[0], conv.stride[0]).unfold(3, spans[1], conv.stride[1])
    patches = windows[..., :: conv.dilation[0], :: conv.dilation[1]].movedim(1, 3)
    return iter(patches.split(max(1, _PATCH_ELEMENTS // patches[0].numel())))
