"""The voice guide: an adapter that learned from someone's writing, and can also say how like it a text is."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from steerlet.exports.cards import SCORE_COMMAND, card, generating
from steerlet.guides.adapter import Adapter, AdapterSpec
from steerlet.guides.voice.likeness import Likeness
from steerlet.guides.voice.requests import Requests
from steerlet.lm.frozen import FrozenLM
from steerlet.lm.replies import token_log_probs
from steerlet.tokenization.tokens import Ids


@dataclass(frozen=True)
class VoiceSpec(AdapterSpec):
    """`piece_tokens` is the length of the pieces that it learned from, and reads a text in."""

    poles: Sequence[float] = (0.0, 0.0)
    piece_tokens: int = 128


class Voice(Likeness, Adapter):
    kind = "voice_adapter"
    title = "a voice"
    spec_type = VoiceSpec

    def log_ratios(self, lm: FrozenLM, ids: Ids) -> list[float]:
        """Each piece is read as the reply to a request for its keywords, as those behind the poles were."""
        size = self.spec.piece_tokens
        requests = Requests(lm.tokens, self.spec.chat, room=(lm.limit or sys.maxsize) - size)
        ratios: list[float] = []
        for start in range(0, len(ids), size):
            piece = ids[start : start + size]
            reply = requests.whole(piece)._replace(ids=piece)
            with lm.running():
                plain = token_log_probs(lm, [reply])
                with self.hook(lm.model):
                    steered = token_log_probs(lm, [reply])
            ratios += (steered - plain).tolist()
        return ratios

    def card(self, manifest: dict[str, Any]) -> str:
        about = (
            "A LoRA adapter that makes an LM word things as one writer does, at the cost of plain sampling. This "
            "folder is also one that PEFT loads. It was trained on their text, so treat it as you would that text: it "
            "may repeat their phrases. Its score is no detector of model-written text."
        )
        uses = [generating("--guide THIS_FOLDER"), SCORE_COMMAND]
        uses.append("merge --guide THIS_FOLDER --format gguf --out voice.gguf")
        return card(manifest, "A voice", about, {"Rank": self.spec.rank}, uses)
