"""The `distil` recipe: an adapter that learns to write as its LM does under any guides."""

from collections.abc import Sequence
from dataclasses import fields
from functools import cached_property
from typing import TYPE_CHECKING, Any

from lightning.pytorch import Callback

from steerlet.api.assembly import generator
from steerlet.api.naming import banned
from steerlet.arguments import GUIDES, Arguments
from steerlet.callbacks.sampler import sampler_among
from steerlet.data.words import WordList
from steerlet.datamodules.chats import Room
from steerlet.errors import UserError
from steerlet.generation.generator import Generator
from steerlet.guide_base.spelling import spelled
from steerlet.guides.value.rewards import Reward
from steerlet.keys import digest
from steerlet.lightning_modules.adapter import AdapterModule
from steerlet.lightning_modules.objectives.base import Objective
from steerlet.lightning_modules.objectives.score import Score
from steerlet.lightning_modules.objectives.teacher import CountingBans, Imitation, Teacher
from steerlet.locations import without_path

if TYPE_CHECKING:
    Guides = Any
else:
    Guides = list[str]  # What the command line takes

_SET_BY_THE_RUN = {"lm", "guides", "system", "ban", "chat", "samples", "seed", "device", "precision", "progress"}
_SET_BY_THE_RUN |= {"max_new_tokens", "repetition_penalty", "server", "trust_remote_code"}


class DistilModule(AdapterModule):
    recipe = "distil"
    share_of_layers = 1.0  # A teacher may act in any of them.

    def __init__(
        self,
        guides: Guides | None = None,
        system: str | None = None,
        ban: str | None = None,
        teacher: dict[str, Any] | None = None,
        lora_rank: int = 16,
        **kwargs: Any,
    ) -> None:
        """The teacher, which is the LM under guides, and the student, which is the LM under an adapter.

        Args:
            guides: As `generate --guide` spells them, in a list: '[runs/mood:positive, runs/news]'.
            system: A system prompt that the teacher gets, and the student learns to do without.
            ban: A file of words and phrases that the teacher never writes. The student will seldom write them.
            teacher: Other keywords of `generate` for the teacher, such as {method: weighted, strength: 2}.
            lora_rank: Of the adapter.
        """
        keywords = teacher or {}
        strays = keywords.keys() - ({field.name for field in fields(Arguments)} - _SET_BY_THE_RUN)
        if strays:
            raise UserError(f"model.teacher takes keywords of `generate` that the run does not set, not {min(strays)}.")
        super().__init__(**kwargs)
        listed = [] if guides is None else guides
        if type(listed) is not list:
            listed = [listed]
        self.ban = WordList("ban", banned(ban)) if ban else None
        self.teaching = {**keywords, "guides": listed, "system": system, "ban": self.ban}

        teachers = [without_path(spelled(guide)) for guide in listed]
        if ban:
            teachers.append("a ban")
        teachers += [name for name in keywords if name in GUIDES]
        self.add_adapter(lora_rank, teachers, system)

    @cached_property
    def teacher(self) -> Generator:
        loading = {"lm": self.lm, "device": str(self.lm.device), "trust_remote_code": self.trust_remote_code}
        return generator(**self.teaching, **loading, max_new_tokens=1, progress=False)

    def build_objective(self) -> Objective:
        teacher = Teacher(self.teacher, getattr(self.data, "reuse_span", 0))
        objective: Objective = Imitation(self, teacher)
        if teacher.resamples:
            objective = Score(self, Reward(self.teacher.resampler.scorers), teacher=teacher)
        return CountingBans(objective, self.ban) if self.ban else objective

    def task_of(self, data: Any, callbacks: Sequence[Callback]) -> dict[str, Any]:
        if not (self.spec.system or self.teacher.guides):
            raise UserError("a student needs a teacher, as in --model.guides '[runs/mood:positive]' or --model.system.")
        if self.spec.system and not self.uses_template(data):
            raise UserError(f"model.system needs a chat model, and {self.lm.name} is not read as one.")
        lookahead = max((wish.lookahead for wish in self.teacher.preferences), default=0)
        data.room = Room(sampler_among(callbacks).tokens + lookahead, "--rollouts.tokens", self.spec.system)
        return super().task_of(data, callbacks)

    def fingerprint(self) -> dict[str, str]:
        return {**super().fingerprint(), "teacher": digest(self.teacher.fingerprints())}
