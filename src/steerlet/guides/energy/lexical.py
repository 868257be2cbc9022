"""An energy that runs no LM: it reads which words a continuation brings, and what it repeats."""

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from steerlet.lm.frozen import FrozenLM
from steerlet.tokenization.tokens import Ids

_GRAM_LENGTHS = (1, 2, 3, 4)
_NEAR_TOKENS = 20  # A repeat within this distance is counted a second time, as a near one.
_SHARES_OF_A_WINDOW = (0.25, 0.5, 0.75)  # The lengths that a short continuation is measured against
_ROWS_FOR_MOMENTS = 4096  # About this many embeddings give their mean and deviation.


def _repeats(prefix: Ids, ids: Ids) -> list[list[bool]]:
    """For each token of `ids`, whether each n-gram that it ends came before, and then whether each did so nearby."""
    text = prefix + ids
    last_end: dict[tuple[int, ...], int] = {}
    flags = []
    for end in range(1, len(text) + 1):
        is_repeat = [False] * len(_GRAM_LENGTHS)
        is_near = [False] * len(_GRAM_LENGTHS)
        for column, n in enumerate(_GRAM_LENGTHS):
            if n > end:
                break
            gram = tuple(text[end - n : end])
            if gram in last_end:
                is_repeat[column] = True
                is_near[column] = end - last_end[gram] <= _NEAR_TOKENS
            last_end[gram] = end
        flags.append(is_repeat + is_near)
    return flags[len(prefix) :]


class LexicalEnergy(nn.Module):
    """Two experts: an MLP on the frozen embedding of each token that is new, and a linear rule on repeats and length.

    Truncated samples lack rare words, which alone tells most of them from real text. One network would learn little
    else, and then prefer the samples that copy a rare name. So each expert is trained alone, and copies earn nothing.
    """

    sums = False
    # Each expert starts at 0. Its gain sets how fast its score moves at the learning rate that they share.
    _GAIN_PER_WORD = 0.2
    _GAIN_PER_REPEAT = 2.0
    # The rare words that the first expert rests on are seldom among the candidates that it is used on.
    _WEIGHT_OF_WORDS = 0.5
    mean: Tensor
    spread: Tensor

    def __init__(self, lm: FrozenLM, window: int = 0, width: int = 64) -> None:
        """`window` is the length of a whole continuation."""
        super().__init__()
        self.lm = lm
        self.tokens = lm.tokens
        self.window = window

        vocabulary = sorted(lm.tokens.ids)[: len(lm.model.get_input_embeddings().weight)]
        stride = max(len(vocabulary) // _ROWS_FOR_MOMENTS, 1)
        embeddings = self._embedded(torch.tensor(vocabulary[::stride])).cpu()
        self.register_buffer("mean", embeddings.mean(0))
        self.register_buffer("spread", embeddings.std())

        self.from_word = nn.Linear(embeddings.shape[1], width)
        self.projection = nn.Linear(width, 1)
        self.from_counts = nn.Linear(2 * len(_GRAM_LENGTHS) + len(_SHARES_OF_A_WINDOW), 1, bias=False)
        for parameter in (*self.projection.parameters(), *self.from_counts.parameters()):
            nn.init.zeros_(parameter)

    def _embedded(self, ids: Tensor) -> Tensor:
        with self.lm.running():
            return self.lm.model.get_input_embeddings()(ids.to(self.lm.device)).float()

    def experts(self, prefixes: list[Ids], continuations: list[list[Ids]]) -> Tensor:
        """The score by words and the score by counts, as [2, prefixes, continuations]."""
        device = self.mean.device
        texts = []
        flags = []
        for prefix, group in zip(prefixes, continuations, strict=True):
            for continuation in group:
                text = self.tokens.through_eos(continuation)
                texts.append(torch.tensor(text))
                flags.append(torch.tensor(_repeats(prefix, text)))
        ids = pad_sequence(texts, batch_first=True)  # [rows, T]
        repeats = pad_sequence(flags, batch_first=True).to(device)  # [rows, T, 2 × n-gram lengths]
        lengths = torch.tensor([len(text) for text in texts], device=device)[:, None]

        is_in_text = torch.arange(ids.shape[1], device=device) < lengths
        is_new_word = is_in_text & ~repeats[..., 0]
        reference_lengths = self.window * torch.tensor(_SHARES_OF_A_WINDOW, device=device)
        shortfalls = (reference_lengths - lengths).clamp(min=0)  # [rows, shares]
        with torch.autocast(device.type, enabled=False):
            embeddings = (self._embedded(ids).to(device) - self.mean) / self.spread
            per_token = self.projection(nn.functional.gelu(self.from_word(embeddings)))[..., 0]
            by_words = self._GAIN_PER_WORD * (per_token * is_new_word).sum(1)
            counts = torch.cat([repeats.sum(1), shortfalls], dim=1)
            by_counts = self._GAIN_PER_REPEAT * self.from_counts(counts)[:, 0]
        return torch.stack([by_words, by_counts]).unflatten(1, (len(prefixes), -1))

    def forward(self, prefixes: list[Ids], continuations: list[list[Ids]]) -> Tensor:
        by_words, by_counts = self.experts(prefixes, continuations)
        return self._WEIGHT_OF_WORDS * by_words + by_counts
