"""The recipes' models. The first three take the images of `images.decode`."""

from torch import Tensor, nn

from benchmarks.algorithms.images import SIDE


def mlp(outputs: int, width: int = 128) -> nn.Module:
    layers = nn.Linear(SIDE**2, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()
    return nn.Sequential(nn.Flatten(), *layers, nn.Linear(width, outputs))


def convnet(outputs: int, batch_norm: bool = False) -> nn.Module:
    """Three convolutions, each of which halves the sides of the image."""
    layers: list[nn.Module] = []
    for before, after in (1, 8), (8, 16), (16, 32):
        layers.append(nn.Conv2d(before, after, 3, stride=2, padding=1, bias=not batch_norm))
        layers += [nn.BatchNorm2d(after), nn.ReLU()] if batch_norm else [nn.ReLU()]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(32 * 2 * 2, outputs))


class RowLSTM(nn.Module):
    """Reads an image from top to bottom, two lines at a time."""

    def __init__(self, outputs: int, width: int = 48) -> None:
        super().__init__()
        self.lstm = nn.LSTM(2 * SIDE, width, batch_first=True)
        self.head = nn.Linear(width, outputs)

    def forward(self, images: Tensor) -> Tensor:
        states, _ = self.lstm(images.view(len(images), -1, 2 * SIDE))
        return self.head(states[:, -1])


class Transformer(nn.Module):
    """Scores the next word at each position, as [rows, words, positions]. Embeddings are tied."""

    def __init__(self, outputs: int, width: int = 64, length: int = 35) -> None:
        super().__init__()
        self.words, self.positions = nn.Embedding(outputs, width), nn.Embedding(length, width)
        for table in self.words, self.positions:
            nn.init.normal_(table.weight, std=0.05)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 4, 4 * width, 0.0, batch_first=True, norm_first=True)
            for _ in range(2)
        )
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, outputs)
        self.head.weight = self.words.weight

    def forward(self, words: Tensor) -> Tensor:
        length = words.shape[1]
        states = self.words(words) + self.positions.weight[:length]
        mask = nn.Transformer.generate_square_subsequent_mask(length)
        for layer in self.layers:
            states = layer(states, mask, is_causal=True)
        return self.head(self.norm(states)).transpose(1, 2)
