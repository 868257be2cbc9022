"""A LoRA adapter that learns to write as its LM does under any guides. A callback brings the teacher's lessons."""

from collections.abc import Sequence
from dataclasses import fields, replace
from typing import TYPE_CHECKING, Any

import torch
from lightning.pytorch import Callback
from torch import Tensor

from steerlet.api.assembly import generator
from steerlet.api.naming import banned
from steerlet.arguments import GUIDES, Arguments
from steerlet.callbacks.teacher import Teacher
from steerlet.data.words import WordList
from steerlet.datamodules.chats import Room
from steerlet.errors import UserError, require_at_least
from steerlet.evaluation.held_out import HeldOut
from steerlet.generation.adapter import Adapter, AdapterSpec, Lora
from steerlet.generation.generator import Generator
from steerlet.generation.prompts import Prompt
from steerlet.generation.spelling import spelled
from steerlet.guides.distil.learning import advantages, divergence, finite, reverse_divergence, sampled_nats
from steerlet.keys import digest
from steerlet.lightning_modules.base import FrozenLmModule
from steerlet.lm.loading import Model
from steerlet.lm.low_rank import Changes, changed, residual_maps, shape_of, stores_transposed
from steerlet.lm.replies import next_log_probs
from steerlet.lm.residual import decoder_layers
from steerlet.locations import without_path
from steerlet.models.adapters import has_adapter
from steerlet.models.settings import DEFAULT_LM

if TYPE_CHECKING:
    Guides = Any
else:
    Guides = list[str]  # What the command line takes

_SET_BY_THE_RUN = {"lm", "guides", "system", "ban", "chat", "samples", "seed", "device", "precision", "progress"}
_SET_BY_THE_RUN |= {"max_new_tokens", "repetition_penalty", "server", "trust_remote_code"}
_ROUNDING = 1e-4  # In nats


def _is_clear_gain(gains: Tensor) -> bool:
    """Whether the teacher's gain on each prompt is more than chance and rounding. A share of less means nothing."""
    standard_error = gains.std() / len(gains) ** 0.5 if len(gains) > 1 else 0
    return bool(gains.mean() > 2 * standard_error + _ROUNDING)


class DistilModule(FrozenLmModule):
    default_lr = 1e-3
    brings = Teacher
    can_be_sharded = True

    def __init__(
        self,
        guides: Guides | None = None,
        system: str | None = None,
        ban: str | None = None,
        teacher: dict[str, Any] | None = None,
        lm: Model = DEFAULT_LM,
        lora_rank: int = 16,
        trust_remote_code: bool = False,
        **kwargs: Any,
    ) -> None:
        """The teacher, which is the LM under guides, and the student, which is the LM under an adapter.

        Args:
            guides: As `generate --guide` spells them, in a list: '[runs/mood:positive, runs/news]'.
            system: A system prompt that the teacher gets, and the student learns to do without.
            ban: A file of words and phrases that the teacher never writes. The student will seldom write them.
            teacher: Other keywords of `generate` for the teacher, such as {method: weighted, strength: 2}.
            lm: The frozen causal LM: a Hugging Face id or a folder.
            lora_rank: Of the adapter, which is on each layer's last map of attention and of the MLP.
            trust_remote_code: Let code that comes with a model run.
        """
        super().__init__(**kwargs)
        require_at_least(1, "model", lora_rank=lora_rank)
        guides = [] if guides is None else guides if type(guides) is list else [guides]
        if strays := (teacher or {}).keys() - ({field.name for field in fields(Arguments)} - _SET_BY_THE_RUN):
            raise UserError(f"model.teacher takes keywords of `generate` that the run does not set, not {min(strays)}.")
        self.ban = WordList("ban", banned(ban)) if ban else None
        self.hold(lm, trust_remote_code)
        if has_adapter(model := self.lm.model):
            raise UserError(f"{self.lm.name} is an adapter itself. Merge it into its base first, and give that.")
        self.teaching = {**(teacher or {}), "guides": guides, "system": system, "ban": self.ban}
        self.teaching.update(trust_remote_code=trust_remote_code, progress=False)
        names = (name for index in range(len(decoder_layers(model))) for name in residual_maps(model, index))
        modules = {name: list(shape_of(model.get_submodule(name))) for name in names}
        teachers = [without_path(spelled(one)) for one in guides] + ["a ban"] * bool(ban)
        teachers += [name for name in teacher or () if name in GUIDES]
        self.spec = AdapterSpec(
            self.lm.name, self.lm.fingerprint, modules, lora_rank, stores_transposed(model), teachers, system
        )
        self.network, self.held_out = Lora(modules, lora_rank), HeldOut(self._metrics)
        self._teacher: Generator | None = None

    @property
    def teacher(self) -> Generator:
        """It is loaded when first needed, so a checkpoint opens without it."""
        if self._teacher is None:
            self._teacher = generator(**self.teaching, lm=self.lm, device=str(self.lm.device), max_new_tokens=1)
        return self._teacher

    @property
    def has_distribution(self) -> bool:
        """Whether the teacher's texts are drawn token by token, with no choice among candidates."""
        return self.teacher.resampler.candidates == 1 and self.teacher.has_token_law

    @property
    def resamples(self) -> bool:
        """Whether the teacher draws among such texts by their scores, as under an energy."""
        resampler = self.teacher.resampler
        is_drawn = resampler.candidates > 1 and bool(resampler.scorers) and not resampler.takes_best
        return is_drawn and self.teacher.has_token_law

    def task_of(self, data: Any, callbacks: Sequence[Callback]) -> dict[str, Any]:
        if not (self.spec.system or self.teacher.guides):
            raise UserError("a student needs a teacher, as in --model.guides '[runs/mood:positive]' or --model.system.")
        if self.spec.system and not self.uses_template(data):
            raise UserError(f"model.system needs a chat model, and {self.lm.name} is not read as one.")
        if rollouts := next((one for one in callbacks if isinstance(one, Teacher)), None):
            lookahead = max((wish.lookahead for wish in self.teacher.preferences), default=0)
            data.room = Room(rollouts.tokens + lookahead, "--rollouts.tokens", self.spec.system)
        return {"chat": self.uses_template(data)}

    def build(self, chat: bool = False, **_: Any) -> None:
        self.spec = replace(self.spec, chat=chat)

    def fingerprint(self) -> dict[str, str]:
        return {**super().fingerprint(), "teacher": digest(self.teacher.fingerprints())}

    def guide(self) -> Adapter:
        """Under FSDP it is a copy, since the adapter is whole only for a moment."""
        with self.unsharded():
            guide = Adapter(self.network, self.spec)
            return guide.times(1) if self.device_mesh else guide

    def shown_prompts(self, data: Any, count: int) -> list[Prompt]:
        return data.collate(data.held_out["validation"][:count])["prompts"]

    def forward(self, batch: dict[str, Any], changes: Changes) -> Tensor:
        """Each token's loss."""
        replies, count = batch["replies"], len(batch["replies"]) // len(batch["prompts"])
        size = count if count > 1 else len(replies)  # A prompt's texts are read together, and their context once.
        with changed(self.lm.model, changes):
            student = torch.cat([next_log_probs(self.lm, replies[x : x + size]) for x in range(0, len(replies), size)])
        if self.has_distribution:
            return divergence(batch["teacher"], student)
        tokens = torch.tensor([token for reply in replies for token in reply.ids], device=student.device)
        nats = sampled_nats(student, tokens, self.teacher.resampler.sampling)
        if not self.resamples:
            return nats
        lengths = torch.tensor([len(reply.ids) for reply in replies], device=nats.device)
        each = advantages(batch["scores"]).to(nats).flatten().repeat_interleave(lengths)
        return reverse_divergence(batch["teacher"], student) + each * (nats - nats.detach())

    def training_step(self, batch: dict[str, Any], batch_idx: int) -> dict[str, Tensor]:
        """Dividing by a batch's own tokens would make the gradient depend on how the ranks share a step."""
        with torch.autocast(self.device.type, enabled=False):
            losses = self(batch, self.network.changes)
        count = losses.new_tensor(len(losses))
        found = {"loss": losses.sum() / batch["most_tokens"], "nats": losses.detach().sum(), "tokens": count}
        return {**found, **({"score": finite(batch["scores"]).mean().to(count)} if self.resamples else {})}

    def _columns(self, batch: dict[str, Any]) -> list[Tensor]:
        """For each prompt: the student's loss, the plain LM's, the tokens, and the two terms of the ratio `kept`."""
        count = len(batch["replies"]) // len(batch["prompts"])
        lengths = torch.tensor([len(reply.ids) for reply in batch["replies"]]).view(-1, count).sum(1)

        def losses(changes: Changes) -> Tensor:
            return torch.stack([own.sum() / count for own in self(batch, changes).split(lengths.tolist())])

        own = losses(self.network.changes)
        if not self.resamples:
            return [own, plain := losses({}), lengths.to(own) / count, plain - own, plain]
        scores = finite(torch.cat([batch["scores"], batch["other_scores"]], 1)).to(own)
        learned, plain, taught = (part.mean(1) for part in scores.split(count, 1))
        return [own - learned, -plain, lengths.to(own) / count, learned - plain, taught - plain]

    def validation_step(self, batch: dict[str, Any], batch_idx: int) -> None:
        columns = self._columns(batch)
        found = [[bool(self.ban and self.ban.pattern.search(x)) for x in texts] for texts in batch.get("samples", ())]
        self.held_out.update(batch.get("rows"), torch.stack([*columns, *map(columns[0].new_tensor, found)], 1))

    def _metrics(self, values: Tensor) -> dict[str, Tensor]:
        """In nats a token. `kept` is a share of the plain LM's KL from the teacher, or of the teacher's gain."""
        own, plain, tokens, gain, most, *broke = values.sum(0)
        metrics = {"loss": own / tokens, "loss_plain": plain / tokens}
        if (self.has_distribution or self.resamples) and _is_clear_gain(values[:, 4]):
            metrics["kept"] = gain / most
        names = ("banned", "banned_plain")
        return {**metrics, **{name: x / len(values) for name, x in zip(names, broke, strict=False)}}
