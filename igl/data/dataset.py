"""The token ids that are scored or fitted on."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

IGNORE_INDEX = -100  # a target that is not scored
# Stored examples are one integer array. A token that is not scored is stored as `~id`, so it is negative.
_PADDING = np.iinfo(np.int32).min


def mark_unscored(ids: np.ndarray, is_scored: np.ndarray) -> np.ndarray:
    """The stored form of token ids."""
    return np.where(is_scored, ids, ~ids)


def get_token_ids(examples: np.ndarray) -> np.ndarray:
    """The inverse of `mark_unscored`."""
    return np.where(examples < 0, ~examples, examples)


def stack_examples(examples: Sequence[np.ndarray]) -> np.ndarray:
    """Stored examples as one padded array [N, T]."""
    result = np.full((len(examples), max(map(len, examples))), _PADDING, np.int64)
    for row, example in zip(result, examples, strict=True):
        row[: len(example)] = example
    return result


@dataclass(frozen=True)
class TokenizedDataset:
    """Examples of up to T tokens. Indexing it with a slice gives a subset of the examples."""

    input_ids: np.ndarray  # [N, T] int64; an example's first token also pads it
    loss_mask: np.ndarray  # [N, T]: the tokens that are scored as targets
    projection_mask: np.ndarray  # [N, T]: the positions whose states are projected and fitted on
    lengths: np.ndarray  # [N]

    @classmethod
    def from_chunks(cls, chunks: np.ndarray, keep_first: int) -> Self:
        """Stored examples or plain ids [N, T], whose first `keep_first` states stay unprojected."""
        positions, is_token = np.arange(chunks.shape[1]), chunks != _PADDING
        ids = get_token_ids(np.where(is_token, chunks, chunks[:, :1])) if (chunks < 0).any() else chunks
        masks = (chunks >= 0) & (positions > 0), is_token & (positions >= keep_first)
        return cls(np.asarray(ids, np.int64), *masks, is_token.sum(1))

    def __len__(self) -> int:
        return len(self.input_ids)

    def __getitem__(self, rows: slice) -> Self:
        """The examples `rows`, without the padding that all of them have."""
        length = self.lengths[rows].max(initial=0)
        arrays = (array[rows, :length] for array in (self.input_ids, self.loss_mask, self.projection_mask))
        return type(self)(*arrays, self.lengths[rows])  # type: ignore[call-arg]

    def get_source_mask(self) -> np.ndarray:
        """[N, T]: the positions that have a next token."""
        return np.arange(self.input_ids.shape[1]) < self.lengths[:, None] - 1

    def get_prediction_mask(self, index: int) -> np.ndarray:
        """The positions of one example that predict a scored token; and the last, if all others do."""
        mask = self.loss_mask[index, : self.lengths[index]]
        return np.append(mask[1:], mask[1:].all())

    def sample_positions(self, count: int, seed: int) -> np.ndarray:
        """Up to `count` indices into the flattened `projection_mask`, drawn from it without replacement."""
        import torch  # its generator defines the sample of `extract_activations`

        positions, generator = np.flatnonzero(self.projection_mask), torch.Generator().manual_seed(seed)
        return positions[torch.randperm(len(positions), generator=generator, device="cpu")[:count].numpy()]
