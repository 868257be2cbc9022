"""The distributions that guides give along texts which are already written."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from steerlet.generation.contract import Batch, Start
from steerlet.generation.prompts import Prompt
from steerlet.lm.decoding import end_turn
from steerlet.lm.frozen import FrozenLM
from steerlet.tokenization.tokens import Ids


class ReplayStep(NamedTuple):
    """One position of a replay: the `rows` whose texts have a token there, and their `log_probs` [rows, vocabulary]."""

    rows: list[int]
    log_probs: Tensor


def _log_probs(logits: Tensor) -> Tensor:
    """log softmax, which is −∞ throughout for a row whose every token is ruled out, where torch gives NaN.

    Guides never lead a text there. But a replayed text may be another model's, and may hold a banned word.
    """
    is_dead_end = logits.isneginf().all(-1, keepdim=True)
    return logits.log_softmax(-1).masked_fill(is_dead_end, -torch.inf)


def replayed(
    lm: FrozenLM, start: Start, prompts: Sequence[Prompt], texts: Sequence[Sequence[Ids]]
) -> Iterator[ReplayStep]:
    """The guided distribution before each token of the texts, by teacher forcing through the decoding state.

    Each prompt has equally many texts, and row `prompt · copies + copy` is one of them. Run it within `lm.running()`.
    """
    row_texts: list[Ids] = []
    keys = []
    for number, group in enumerate(texts):
        row_texts += group
        keys.append([("replay", number, copy) for copy in range(len(group))])
    longest = max(map(len, row_texts))
    if longest == 0:
        return
    contexts = [prompt.context(lm.tokens) for prompt in prompts]
    state = start(Batch(lm, contexts, keys, longest, prompts))

    # The state drops rows as their texts end. A slot is a place in the state, and `live_rows` gives each slot's row.
    live_rows = list(range(len(row_texts)))
    for place in range(longest):
        slots = [slot for slot, row in enumerate(live_rows) if place < len(row_texts[row])]
        yield ReplayStep([live_rows[slot] for slot in slots], _log_probs(state.logits()[slots]))

        continuing_slots = [slot for slot in slots if place + 1 < len(row_texts[live_rows[slot]])]
        if not continuing_slots:
            return
        if len(continuing_slots) < len(live_rows):
            state.select(torch.tensor(continuing_slots, device=lm.device))
        live_rows = [live_rows[slot] for slot in continuing_slots]
        tokens = [row_texts[row][place] for row in live_rows]
        state.step(torch.tensor(tokens, device=lm.device))
        end_turn()
