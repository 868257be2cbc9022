"""The distributions that guides give along texts which are already written."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from steerlet.generation.contract import Batch, Start
from steerlet.generation.prompts import Prompt
from steerlet.lm.decoding import end_turn
from steerlet.lm.frozen import FrozenLM
from steerlet.tokenization.tokens import Ids


def replayed(
    lm: FrozenLM, start: Start, prompts: Sequence[Prompt], texts: Sequence[Sequence[Ids]]
) -> Iterator[tuple[list[int], Tensor]]:
    """For each position: the rows that have a token there, and their log-probabilities [rows, vocabulary] before it.

    Each prompt has equally many texts. Run it within `lm.running()`.
    """
    rows, contexts = [ids for group in texts for ids in group], [prompt.context(lm.tokens) for prompt in prompts]
    if not (longest := max(map(len, rows))):
        return
    keys = [[("replay", number, copy) for copy in range(len(group))] for number, group in enumerate(texts)]
    state, live = start(Batch(lm, contexts, keys, longest, prompts)), list(range(len(rows)))
    for place in range(longest):
        here = [index for index, row in enumerate(live) if place < len(rows[row])]
        yield [live[index] for index in here], state.logits()[here].log_softmax(-1)
        if going := [index for index in here if place + 1 < len(rows[live[index]])]:
            if len(going) < len(live):
                state.select(torch.tensor(going, device=lm.device))
            live = [live[index] for index in going]
            state.step(torch.tensor([rows[row][place] for row in live], device=lm.device))
            end_turn()
