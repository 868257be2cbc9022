"""A voice. The DataModule brings pieces of someone's writing, and a callback the LM's replies.

Both terms of s(h, v) = b(v) + ⟨U h, e(v)⟩ are learned by NCE on each token. For b the negatives are the tokens of those
replies, and the optimum follows from counts. For U they are what the LM under b would draw in each real token's place,
so U learns what b leaves of the residual, and cannot gain by telling contexts apart.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from lightning.pytorch import Callback
from torch import Tensor

from steerlet.callbacks.replies import ReplyWriter
from steerlet.errors import DataError, require_at_least
from steerlet.evaluation.held_out import HeldOut
from steerlet.generation.calibration import Budget, MostKl, most_kl
from steerlet.generation.output_shift import LowRank
from steerlet.generation.prompts import Prompt
from steerlet.generation.trials import TRIAL_PROMPTS, TrialPrompts
from steerlet.generation.whitened import WhitenedShift
from steerlet.guides.vector.probe import auroc
from steerlet.guides.voice.bias import Vocabulary
from steerlet.guides.voice.guide import Voice, VoiceSpec, log_ratios
from steerlet.keys import digest, uniforms
from steerlet.lightning_modules.base import FrozenLmModule
from steerlet.lm.frozen import FrozenLM
from steerlet.lm.loading import Model
from steerlet.lm.replies import Reply, force
from steerlet.lm.sampling import spread_draws
from steerlet.models.settings import DEFAULT_LM, Precision
from steerlet.tokenization.tokens import Ids

_ALTERNATIVES, _TOKENS_AT_ONCE, _MOST_KEPT_REPLIES = 16, 256, 2048
_COMMON = 5e-4  # A token with this share of the writing is no part of any subject.
_LEAST_GAP = 0.02
_MOST_GAIN = 1.1  # Far more than the residual would be a caricature.


class VoiceModule(FrozenLmModule):
    default_lr = 0.005
    brings = ReplyWriter
    #: [3, vocabulary]: the tokens of the writer, of the plain LM and of the steered one
    counts: Tensor
    bias: Tensor
    first_bias: Tensor
    poles: Tensor

    def __init__(
        self,
        lm: Model = DEFAULT_LM,
        rank: int = 8,
        kl: MostKl = "auto",
        precision: Precision | None = None,
        trust_remote_code: bool = False,
        **kwargs: Any,
    ) -> None:
        """The LM and its voice.

        Args:
            lm: The frozen causal LM: a Hugging Face id or a folder.
            rank: Of the part that depends on the context.
            kl: Weight 1 has at most this KL from the LM, in nats a token. `auto` is 0.3 in a chat, and otherwise 1.
            precision: Of the LM while the voice learns. By default bf16, on a GPU and on a CPU that is built for it.
            trust_remote_code: Let code that comes with the model run.
        """
        super().__init__(**kwargs)
        require_at_least(1, "model", rank=rank)
        self.hold(lm, trust_remote_code)
        (size, width), self.asked_kl, self.lm_precision = self.lm.output_layer.table.shape, kl, precision
        self.spec = VoiceSpec(self.lm.name, self.lm.fingerprint, width, size, min(rank, width))
        self.network, self.held_out = WhitenedShift(width, self.spec.rank), HeldOut(self._metrics)
        for name, shape in {"counts": (3, size), "bias": (size,), "first_bias": (size,), "poles": (2,)}.items():
            self.register_buffer(name, torch.zeros(shape))
        #: For the report: the first that the plain LM wrote, on all ranks.
        self.plain_replies: list[Reply] = []
        self._budget: Budget | None = None

    def task_of(self, data: Any, callbacks: Sequence[Callback]) -> dict[str, Any]:
        """Only a reply's end says when to stop. A text's is wherever its file was cut."""
        self._requests = next((one.prompts for one in callbacks if isinstance(one, ReplyWriter)), None)
        return {"chat": self.uses_template(data), "learns_end": bool(data.corpus.first.turns)}

    def build(self, chat: bool = False, learns_end: bool = False, **_: Any) -> None:
        self.spec, self.kl, self.learns_end = replace(self.spec, chat=chat), most_kl(self.asked_kl, chat), learns_end
        self.end: Ids = self.lm.reply_ending(chat)

    def fingerprint(self) -> dict[str, str]:
        return {**super().fingerprint(), "prompts": digest(repr(self._requests))}

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint["plain_replies"] = list(map(list, self.plain_replies))

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        self.plain_replies = [Reply(*parts) for parts in checkpoint["plain_replies"]]

    @property
    def writing_lm(self) -> FrozenLM:
        return self.running_lm.for_chat if self.spec.chat else self.running_lm

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary(self.writing_lm, self.learns_end)

    def _voice(self, gain: float, low_rank: bool = True, bias: Tensor | None = None) -> Voice:
        """The output layer's own scale is divided out."""
        unit = gain / self.lm.output_layer.scale
        u = self.network.low_rank(unit * low_rank)
        spec = replace(self.spec, gain=gain, poles=self.poles.tolist())
        return Voice(LowRank(u.down, u.up, unit * (self.bias if bias is None else bias)), spec)

    def guide(self) -> Voice:
        return self._voice(float(self.network.gain))

    def with_bias_alone(self, bias: Tensor) -> Voice:
        return self._voice(1.0, False, bias)

    def first_round(self) -> Voice:
        return self.with_bias_alone(self.first_bias)

    def _prompts(self) -> list[Prompt]:
        trials = TrialPrompts(self.generation_callback.prompts, self.spec.chat, self.data.chat_template_kwargs)
        return trials.of("validation", self.lm)

    def shown_prompts(self, data: Any, count: int) -> list[Prompt]:
        return self._prompts()[:count]

    def budget(self) -> Budget:
        if self._budget is None or self._budget.lm.model is not self.running_lm.model:
            rows = max(min(self.data.wanted["validation"], TRIAL_PROMPTS), 2)
            self._budget = Budget(self.running_lm, self._prompts(), self.generation_callback.tokens, self.kl, rows)
        return self._budget

    def _tally(self, texts: Sequence[Ids]) -> Tensor:
        own = torch.tensor([token for ids in texts for token in ids], dtype=torch.long).bincount(
            minlength=len(self.bias)
        )
        return self.trainer.strategy.reduce(own.to(self.bias), reduce_op="sum")

    def _count(self, batch: dict[str, Any]) -> None:
        """A piece counts in its first epoch alone. A word that a reply took from its request is no habit."""
        self.counts[0] += self._tally(
            [x.ids for x, epoch in zip(batch["real"], batch["refreshes"], strict=True) if not epoch]
        )
        common = {*(self.counts[0] > _COMMON * self.counts[0].sum()).nonzero()[:, 0].tolist(), *self.end}
        asked = (set(reply.context) - common for reply in batch["negatives"])
        own = [[x for x in reply.ids if x not in held] for reply, held in zip(batch["negatives"], asked, strict=True)]
        self.counts[1 + batch["is_steered"]] += self._tally(own)
        self.bias.copy_(self.vocabulary.bias(*self.counts))
        if not batch["is_steered"]:
            self.first_bias.copy_(self.bias)
            for rank in range(self.trainer.world_size) if len(self.plain_replies) < _MOST_KEPT_REPLIES else ():
                self.plain_replies += self.trainer.strategy.broadcast(batch["negatives"], rank)

    def _alternatives(self, batch: dict[str, Any], states: Tensor) -> Tensor:
        rows = zip(batch["ids"], batch["refreshes"], batch["real"], strict=True)
        drawn = (uniforms((self.data.seed, "alternatives", *key), len(reply.ids)) for *key, reply in rows)
        randomness, layer = torch.cat(list(map(torch.from_numpy, drawn))).to(self.device), self.running_lm.output_layer
        runs = zip(states.split(_TOKENS_AT_ONCE), randomness.split(_TOKENS_AT_ONCE), strict=True)
        return torch.cat(
            [spread_draws((layer.log_probs(x) + self.bias).softmax(-1), y, _ALTERNATIVES) for x, y in runs]
        )

    def training_step(self, batch: dict[str, Any], batch_idx: int) -> dict[str, Tensor]:
        table = self.lm.output_layer.table
        with self.running_lm.running():
            self._count(batch)
            real = force(self.running_lm, batch["real"])
            states = real.states[0].float()
            alternatives = self._alternatives(batch, states)
        with torch.autocast(self.device.type, enabled=False):
            if not self.network.is_whitened:
                self.network.whiten(table, states, alternatives, self.mean_over_ranks)
            shifts = self.network.shifts(table, states, real.tokens, alternatives)
            losses = F.softplus(-shifts[:, 0]) + F.softplus(shifts[:, 1:]).mean(1)
        count = losses.new_tensor(len(losses))
        return {"loss": losses.sum() / self.mean_over_ranks(count, torch.ones_like(count)), "tokens": count}

    def validation_step(self, batch: dict[str, Any], batch_idx: int) -> None:
        shift, totals = self._voice(1.0).network, []
        for sign, name in ((-1, "negatives"), (1, "real")):
            each = log_ratios(self.running_lm, shift, [Reply(x.context, x.ids or [0]) for x in batch[name]])
            parts = ([x.new_tensor(len(x)), x.sum(), x.square().sum(), F.softplus(-sign * x).sum()] for x in each)
            totals.append(torch.stack(list(map(torch.stack, parts))))
        self.held_out.update(batch.get("rows"), torch.cat(totals, 1))

    def _metrics(self, values: Tensor) -> dict[str, Tensor]:
        """`gap` is how much more the voice raises the writer's tokens than the LM's, in nats a token."""
        sides = values.view(-1, 2, 4)
        tokens, total, squares, loss = sides.sum(0).T
        means, of_texts = total / tokens, sides[..., 1] / sides[..., 0]
        is_real = torch.arange(of_texts.numel(), device=of_texts.device) % 2 == 1
        metrics = {"loss": (loss / tokens).sum(), "gap": means[1] - means[0]}
        metrics["auroc"] = auroc(of_texts.flatten(), is_real)
        if self.trainer.testing or self.trainer.sanity_checking:
            return metrics
        error = ((squares / tokens - means.square()) / tokens).sum().sqrt()
        if not metrics["gap"] > max(3 * float(error), _LEAST_GAP):
            raise DataError(
                f"{self.lm.name} already sounds like this writing, as far as a voice can tell: on held-out text it "
                f"favours the writer by {metrics['gap']:.3f} nats a token, which may be chance. So there is no voice "
                "to learn. If the text is not a model's own, give more of it, or more --trainer.max_steps."
            )
        self.poles.copy_(means)
        self.network.gain.fill_(self.budget().strongest(self._voice, [1], most=_MOST_GAIN))
        self.as_on_the_first_rank(self.network.gain)
        return {**metrics, "gain": self.network.gain}
