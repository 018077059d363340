"""The models that the benchmarks train, as plain data."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

CLASSES = 10
WARMUP_STEPS = 2  # of a codec: the fewest that PyTorch allows


TRANSFORMER_SIZES = {"d_model": 256, "nhead": 4, "dim_feedforward": 1024, "dropout": 0.1}
TRANSFORMER_LAYERS, TOKENS, VOCABULARY = 4, 64, 1024
TABLE, IDS = (1_000_000, 16), 26  # of the recommender, and the ids in a row


class Workload(NamedTuple):
    batch: int
    widths: tuple[int, ...] = ()  # of the ReLU network that it is, or ends in
    kind: str = "mlp"

    @property
    def optimizer(self) -> str:
        return "Adam" if self.kind in ("transformer", "recommender") else "Momentum"

    @property
    def gradient_bytes(self) -> int:
        return 4 * sum((rows + 1) * columns for rows, columns in itertools.pairwise(self.widths))

    def batch_for(self, seed: int) -> dict[str, np.ndarray]:
        random, rows = np.random.default_rng(seed), self.batch
        if self.kind == "transformer":
            x, y = random.integers(VOCABULARY, size=(2, rows, TOKENS))
            return {"x": x, "y": y.reshape(-1)}
        if self.kind == "recommender":
            x = random.integers(TABLE[0], size=(rows, IDS))
        else:
            row = self.widths[:1] or (3, 32, 32)
            x = random.normal(size=(rows, *row)).astype("float32")
        return {"x": x, "y": random.integers(CLASSES, size=rows)}

    def network(self, nn, resnet18: Callable, **layer_options):
        """`nn` is Paddle's or PyTorch's."""
        if self.kind == "recommender":
            return nn.Sequential(nn.Embedding(*TABLE), nn.Flatten(), self._mlp(nn))
        if self.kind == "transformer":
            width, options = TRANSFORMER_SIZES["d_model"], TRANSFORMER_SIZES | layer_options
            layers = (
                nn.TransformerEncoderLayer(**options, activation="gelu")
                for _ in range(TRANSFORMER_LAYERS)
            )
            ends = nn.Flatten(0, 1), nn.Linear(width, VOCABULARY)
            return nn.Sequential(nn.Embedding(VOCABULARY, width), *layers, *ends)
        return self._mlp(nn) if self.widths else resnet18()

    def _mlp(self, nn):
        layers = [(nn.Linear(*size), nn.ReLU()) for size in itertools.pairwise(self.widths)]
        return nn.Sequential(*list(itertools.chain(*layers))[:-1])


DEEP = Workload(64, (64,) * 40 + (CLASSES,))
WIDE = Workload(64, (784, 2048, 2048, CLASSES))
WIDE_X10 = Workload(64, (784, 7296, 7296, CLASSES))
# Adam's state for these has 0.4 GB and 4 GB.
STATE_400_MB = Workload(8, (784, 6700, 6700, CLASSES))
STATE_4_GB = Workload(8, (784, 22000, 22000, CLASSES))
RESNET18 = Workload(16, kind="resnet18")
TRANSFORMER = Workload(8, kind="transformer")
RECOMMENDER = Workload(256, (IDS * TABLE[1], 256, 128, CLASSES), "recommender")
