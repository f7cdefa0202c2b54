"""What the examples share: a small transformer, and the text that it learns to continue.

The text is Python's own language reference, which comes with Python as the source of `help()`.
"""

from pydoc_data.topics import topics

import torch
from torch import nn

CONTEXT = 32
WIDTH = 64
SYMBOLS = 128


class Text(torch.utils.data.Dataset[torch.Tensor]):
    """Each sample is `CONTEXT` characters, and the one after them."""

    def __init__(self) -> None:
        text = " ".join(" ".join(topics.values()).split())
        self.characters = torch.tensor(list(text.encode("ascii", "ignore")))

    def __len__(self) -> int:
        return (len(self.characters) - 1) // CONTEXT

    def __getitem__(self, index: int) -> torch.Tensor:
        return self.characters[index * CONTEXT :][: CONTEXT + 1]


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.symbols = nn.Embedding(SYMBOLS, WIDTH)
        self.places = nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 2 * WIDTH, 0.05, batch_first=True, norm_first=True)
            for _ in range(2)
        )
        self.head = nn.Linear(WIDTH, SYMBOLS)

    def forward(self, samples: torch.Tensor) -> torch.Tensor:
        """The loss of predicting each character from those before it."""
        hidden = self.symbols(samples[:, :-1]) + self.places.weight
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT, samples.device)
        for block in self.blocks:
            hidden = block(hidden, mask, is_causal=True)
        return nn.functional.cross_entropy(self.head(hidden).transpose(1, 2), samples[:, 1:])
