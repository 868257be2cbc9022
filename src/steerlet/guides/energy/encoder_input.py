"""From the LM's token ids to an encoder's.

Where the encoder has every token of the LM, as RoBERTa has GPT-2's, ids are mapped one to one. Other pairs go through
text, real and sampled alike.
"""

from typing import Any

from steerlet.console import notice
from steerlet.lm.frozen import context_limit
from steerlet.tokenization.tokens import Ids, Tokens


class EncoderInput:
    def __init__(self, source: Tokens, target: Tokens, config: Any) -> None:
        self.source, self.target = source, target
        own = target.tokenizer
        self.opening = _first_given(own.cls_token_id, target.bos)
        self.closing = _first_given(own.sep_token_id, target.eos)
        # RoBERTa's positions start at 2.
        self.limit = min((context_limit(config) or 2**31) - 2, own.model_max_length)
        self._told_of_cut = False

        special, vocabulary = set(source.tokenizer.all_special_ids), own.get_vocab()
        table = {i: vocabulary.get(token) for token, i in source.tokenizer.get_vocab().items() if i not in special}
        self.table = None if None in table.values() else table

    def _translate(self, ids: Ids, after: Ids) -> Ids:
        if self.table is not None:
            return [self.table[i] for i in ids if i in self.table]
        return self.target.encode([self.source.decode(ids, after)])[0]

    def layout(self, prefix: Ids, continuations: list[Ids]) -> list[tuple[Ids, Ids]]:
        """The text runs on with no mark between prefix and continuation, as in the encoder's pretraining."""
        context = self._translate(prefix, [])
        rows = []
        for ids in continuations:
            ended = ids[-1:] == [self.source.eos]
            pooled = self._translate(ids, prefix) + self.closing * (2 if ended else 1)
            room = self.limit - len(self.opening)
            excess = max(len(context) + len(pooled) - room, 0)
            if excess and not self._told_of_cut:
                self._told_of_cut = True
                notice(f"Some texts pass the encoder's {self.limit} tokens. It reads the last ones that fit.")
            rows.append((self.opening + context[excess:], pooled[-room:]))
        return rows


def _first_given(*ids: int | None) -> Ids:
    return [i for i in ids if i is not None][:1]
