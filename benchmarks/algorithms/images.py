"""Write Fashion-MNIST at 14 × 14 pixels, which is small enough for many runs on two cores.

The first 49,152 training images become `train`, and the others `validation`. `shifted` has each of
the first ten times: in five positions, flipped and not.
"""

from functools import cache

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.workloads import DATA, read_files

FOLDER = DATA.with_name("fashion-mnist-14")
SIDE = 14
_TRAIN = 3 * 16_384  # whole batches of the largest size
_SHIFTS = (0, 0), (0, 1), (0, -1), (1, 0), (-1, 0)


def decode(images: list[bytes]) -> Tensor:
    """The recipes' `transform`. It standardises the pixels."""
    pixels = np.frombuffer(b"".join(images), np.uint8).reshape(-1, 1, SIDE, SIDE)
    return torch.from_numpy((pixels - np.float32(73)) / np.float32(82))


@cache
def read(split: str) -> tuple[Tensor, Tensor]:
    rows = pq.read_table(FOLDER / split)
    return decode(rows["features"].to_pylist()), torch.tensor(rows["label"].to_numpy())


def write() -> None:
    (images, labels), test = (
        read_files(sorted(map(str, (DATA / split).glob("*.parquet"))))
        for split in ("train", "test")
    )
    _write("validation", images[_TRAIN:], labels[_TRAIN:])
    _write("test", *test)
    images, labels = images[:_TRAIN].view(-1, 28, 28), labels[:_TRAIN]
    _write("train", images, labels)
    for number, shift in enumerate(_SHIFTS):
        moved = images.roll(shift, (1, 2))
        _write("shifted", torch.cat([moved, moved.flip(2)]), labels.repeat(2), number)


def _write(split: str, images: Tensor, labels: Tensor, number: int = 0) -> None:
    pixels = F.avg_pool2d(images.view(-1, 28, 28), 2).mul(255).round().byte().numpy()
    rows = pa.table({"features": [image.tobytes() for image in pixels], "label": labels.numpy()})
    (FOLDER / split).mkdir(parents=True, exist_ok=True)
    pq.write_table(rows, FOLDER / split / f"images-{number}.parquet")
