"""An energy that runs no LM: it reads which words a continuation brings, and what it repeats."""

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from steerlet.lm.frozen import FrozenLM
from steerlet.tokenization.tokens import Ids

_GRAMS, _NEAR = (1, 2, 3, 4), 20
_SHARES_OF_A_WINDOW = (0.25, 0.5, 0.75)
_ROWS_FOR_MOMENTS = 4096


def _repeats(prefix: Ids, ids: Ids) -> list[list[bool]]:
    """For each token, whether each n-gram that it ends came before, and whether that was near."""
    text, seen, flags = prefix + ids, dict[tuple[int, ...], int](), []
    for end in range(1, len(text) + 1):
        grams = [tuple(text[end - n : end]) if end >= n else () for n in _GRAMS]
        flags.append([gram in seen for gram in grams] + [end - seen.get(gram, -_NEAR) <= _NEAR for gram in grams])
        seen.update(dict.fromkeys(filter(None, grams), end))
    return flags[len(prefix) :]


class LexicalEnergy(nn.Module):
    """Two experts: an MLP on the frozen embedding of each token that is new, and a linear rule on repeats and length.

    Truncated samples lack rare words, which alone tells most of them from real text. One network would learn little
    else, and then prefer the samples that copy a rare name. So each expert is trained alone, and copies earn nothing.
    """

    sums = False
    _GAIN_PER_WORD, _GAIN_PER_REPEAT = 0.2, 2.0
    # The rare words that the first expert rests on are seldom among the candidates that it is used on.
    _WEIGHT_OF_WORDS = 0.5
    mean: Tensor
    spread: Tensor

    def __init__(self, lm: FrozenLM, window: int = 0, width: int = 64) -> None:
        """`window` is the length of a whole continuation."""
        super().__init__()
        self.lm, self.tokens, self.window = lm, lm.tokens, window
        known = sorted(lm.tokens.ids)[: len(lm.model.get_input_embeddings().weight)]
        rows = self._embedded(torch.tensor(known[:: max(len(known) // _ROWS_FOR_MOMENTS, 1)])).cpu()
        self.register_buffer("mean", rows.mean(0))
        self.register_buffer("spread", rows.std())
        self.from_word = nn.Linear(rows.shape[1], width)
        self.projection = nn.Linear(width, 1)
        self.from_counts = nn.Linear(2 * len(_GRAMS) + len(_SHARES_OF_A_WINDOW), 1, bias=False)
        for parameter in (*self.projection.parameters(), *self.from_counts.parameters()):
            nn.init.zeros_(parameter)

    def _embedded(self, ids: Tensor) -> Tensor:
        with self.lm.running():
            return self.lm.model.get_input_embeddings()(ids.to(self.lm.device)).float()

    def experts(self, prefixes: list[Ids], continuations: list[list[Ids]]) -> Tensor:
        """[2, prefixes, continuations]"""
        pairs = zip(prefixes, continuations, strict=True)
        rows = [(prefix, self.tokens.through_eos(ids)) for prefix, group in pairs for ids in group]
        device = self.mean.device
        ids = pad_sequence([torch.tensor(own) for _, own in rows], True)
        repeats = pad_sequence([torch.tensor(_repeats(*row)) for row in rows], True).to(device)
        lengths = torch.tensor([[len(own)] for _, own in rows], device=device)
        is_new = (torch.arange(ids.shape[1], device=device) < lengths) & ~repeats[..., 0]
        lacking = (self.window * torch.tensor(_SHARES_OF_A_WINDOW, device=device) - lengths).clamp(min=0)
        with torch.autocast(device.type, enabled=False):
            hidden = nn.functional.gelu(self.from_word((self._embedded(ids).to(device) - self.mean) / self.spread))
            words = self._GAIN_PER_WORD * (self.projection(hidden)[..., 0] * is_new).sum(1)
            counts = self._GAIN_PER_REPEAT * self.from_counts(torch.cat([repeats.sum(1), lacking], dim=1))[:, 0]
        return torch.stack([words, counts]).unflatten(1, (len(prefixes), -1))

    def forward(self, prefixes: list[Ids], continuations: list[list[Ids]]) -> Tensor:
        words, counts = self.experts(prefixes, continuations)
        return self._WEIGHT_OF_WORDS * words + counts
