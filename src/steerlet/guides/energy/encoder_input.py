"""From the LM's token ids to an encoder's.

Where the encoder has every token of the LM, as RoBERTa has GPT-2's, ids are mapped one to one. Other pairs go through
text, real and sampled alike.
"""

from typing import Any, NamedTuple

from steerlet.console import notice
from steerlet.lm.frozen import context_limit
from steerlet.tokenization.tokens import Ids, Tokens

_NO_LIMIT = 2**31
_RESERVED_POSITIONS = 2  # RoBERTa's positions start at 2.


class InputRow(NamedTuple):
    """A transformer's input for one continuation: ids that are only read, then those whose states are pooled too."""

    read: Ids
    pooled: Ids


def _mark(preferred: int | None, otherwise: int | None) -> Ids:
    """The first of two special tokens that a tokenizer has, as a list, which is empty if it has neither."""
    for token in (preferred, otherwise):
        if token is not None:
            return [token]
    return []


def _id_table(source: Tokens, target: Tokens) -> dict[int, int] | None:
    """The target's id for each ordinary token of the source, or None if it lacks any of them."""
    special = set(source.tokenizer.all_special_ids)
    target_ids = target.tokenizer.get_vocab()
    table = {}
    for token, source_id in source.tokenizer.get_vocab().items():
        if source_id in special:
            continue
        if token not in target_ids:
            return None
        table[source_id] = target_ids[token]
    return table


class EncoderInput:
    """Lays out texts in the LM's tokens, `source`, as rows in the encoder's, `target`."""

    def __init__(self, source: Tokens, target: Tokens, config: Any) -> None:
        self.source = source
        self.target = target
        self.opening = _mark(target.tokenizer.cls_token_id, target.bos)
        self.closing = _mark(target.tokenizer.sep_token_id, target.eos)
        positions = context_limit(config) or _NO_LIMIT
        self.limit = min(positions - _RESERVED_POSITIONS, target.tokenizer.model_max_length)
        self.table = _id_table(source, target)
        self._has_warned_of_cut = False

    def _translate(self, ids: Ids, after: Ids) -> Ids:
        """The encoder's ids for the LM's, which come `after` others. Special tokens are dropped."""
        if self.table is not None:
            return [self.table[token] for token in ids if token in self.table]
        text = self.source.decode(ids, after)
        return self.target.encode([text])[0]

    def layout(self, prefix: Ids, continuations: list[Ids]) -> list[InputRow]:
        """A row for each continuation. No mark parts it from its prefix, as in the encoder's pretraining."""
        context = self._translate(prefix, [])
        room = self.limit - len(self.opening)
        rows = []
        for ids in continuations:
            pooled = self._translate(ids, prefix) + self.closing
            if ids[-1:] == [self.source.eos]:
                pooled += self.closing  # A second closing mark stands for the LM's EOS.
            excess = max(len(context) + len(pooled) - room, 0)
            if excess and not self._has_warned_of_cut:
                self._has_warned_of_cut = True
                notice(f"Some texts pass the encoder's {self.limit} tokens. It reads the last ones that fit.")
            rows.append(InputRow(read=self.opening + context[excess:], pooled=pooled[-room:]))
        return rows
