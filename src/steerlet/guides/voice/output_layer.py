"""A voice that shifts the output layer. Only stored exports hold one: the `voice` recipe trains an adapter.

The logit of token v gains b(v) + ⟨U h, e(v)⟩, where h is the LM's last hidden state, e(v) the output layer's row for v,
b a learned bias and U a learned matrix of low rank.
"""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from steerlet.exports.cards import SCORE_COMMAND, card, generating
from steerlet.generation.prompts import neutral_context
from steerlet.guide_base.output_shift import LowRank, OutputShift
from steerlet.guide_base.saved import Spec
from steerlet.guides.voice.likeness import Likeness
from steerlet.lm.frozen import FrozenLM
from steerlet.lm.replies import Reply, teacher_force
from steerlet.tokenization.tokens import Ids

_TOKENS_AT_ONCE = 256


@dataclass(frozen=True)
class OutputVoiceSpec(Spec):
    """What such a voice is, as steerlet.json holds it.

    Weight 1 is `gain` times the shift that was learned, and the `poles` are those of that shift.
    """

    width: int
    vocabulary: int
    rank: int
    chat: bool = False
    gain: float = 0.0
    poles: Sequence[float] = (0.0, 1.0)


class OutputVoice(Likeness, OutputShift):
    """A bias and a low-rank shift of the LM's output layer, toward one writer's words."""

    kind = "voice"
    title = "a voice"
    spec_type = OutputVoiceSpec

    @classmethod
    def build(cls, spec: OutputVoiceSpec) -> LowRank:  # type: ignore[override]
        down, up = torch.zeros(2, spec.width, spec.rank)
        return LowRank(down, up, torch.zeros(spec.vocabulary))

    def log_ratios(self, lm: FrozenLM, ids: Ids) -> list[float]:
        """log q − log p of each token, for the voice q and the plain LM p. A long text is read in separate chunks."""
        context = neutral_context(lm.tokens, self.spec.chat)
        size = min(_TOKENS_AT_ONCE, (lm.limit or sys.maxsize) - len(context))
        # Weight 1 is `gain` times what was learned. The scale of likeness was measured before that, so undo it.
        gain = self.spec.gain or 1
        shift = self.times(1 / gain).network.to(lm.device)
        layer = lm.output_layer
        ratios: list[float] = []
        with lm.running():
            factors = shift.token_factors(layer).T
            for start in range(0, len(ids), size):
                forced = teacher_force(lm, [Reply(context, ids[start : start + size])])
                states = forced.states[0]  # [tokens, width]
                log_p = layer.log_probs(states)  # [tokens, vocabulary]
                log_q = shift.add_to(log_p.clone(), states, factors, layer.scale).log_softmax(-1)
                token_ratios = (log_q - log_p).gather(1, forced.tokens[:, None])
                ratios += token_ratios[:, 0].tolist()
        return ratios

    def card(self, manifest: dict[str, Any]) -> str:
        about = (
            "A change to an LM's output layer that makes it word things as one writer does. It holds none of their "
            "sentences, but it does tell which words they favour. Its score is no detector of model-written text."
        )
        uses = [generating("--guide THIS_FOLDER"), SCORE_COMMAND, "merge --guide THIS_FOLDER --out steered"]
        return card(manifest, "A voice", about, {"Rank": self.spec.rank}, uses)
