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
from steerlet.datamodules.prompts import PromptDataModule
from steerlet.errors import UserError
from steerlet.generation.generator import Generator
from steerlet.guide_base.spelling import spelled
from steerlet.guides.value.rewards import Reward
from steerlet.keys import digest
from steerlet.lightning_modules.adapter import AdapterModule
from steerlet.lightning_modules.objectives.base import Objective
from steerlet.lightning_modules.objectives.score import RewardObjective
from steerlet.lightning_modules.objectives.teacher import CountingBans, Imitation, Teacher
from steerlet.locations import without_path

if TYPE_CHECKING:
    Guides = Any
else:
    Guides = list[str]  # What the command line takes

#: The keywords of `generate` that `model.teacher` may not give
_SET_BY_THE_RUN = {
    "lm",
    "guides",
    "system",
    "ban",
    "chat",
    "samples",
    "seed",
    "device",
    "precision",
    "progress",
    "max_new_tokens",
    "repetition_penalty",
    "server",
    "trust_remote_code",
}


def _check_teacher_keywords(keywords: dict[str, Any]) -> None:
    allowed = {field.name for field in fields(Arguments)} - _SET_BY_THE_RUN
    strays = keywords.keys() - allowed
    if strays:
        raise UserError(f"model.teacher takes keywords of `generate` that the run does not set, not {min(strays)}.")


def _as_list(guides: Guides | None) -> list[Any]:
    """`model.guides` as a list. In Python it may also be a single guide, such as a tuple of a run and its weight."""
    if guides is None:
        return []
    if type(guides) is list:
        return guides
    return [guides]


class DistilModule(AdapterModule):
    """Trains an adapter, the student, to write as the same LM does under guides, which is the teacher."""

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
        _check_teacher_keywords(keywords)
        super().__init__(**kwargs)
        guides = _as_list(guides)
        self.ban = WordList("ban", banned(ban)) if ban else None
        self.teacher_keywords = dict(keywords, guides=guides, system=system, ban=self.ban)

        # The guide's card lists these.
        teacher_names = [without_path(spelled(guide)) for guide in guides]
        if ban:
            teacher_names.append("a ban")
        # A teacher may also get guides by their own keywords, such as `energy` or `words`.
        teacher_names += [name for name in keywords if name in GUIDES]
        self.add_adapter(lora_rank, teacher_names, system)

    @cached_property
    def teacher(self) -> Generator:
        """The LM under the teacher's guides, which are loaded when first needed."""
        return generator(
            **self.teacher_keywords,
            lm=self.lm,
            device=str(self.lm.device),
            trust_remote_code=self.trust_remote_code,
            max_new_tokens=1,  # Each prompt brings its own length.
            progress=False,
        )

    def build_objective(self) -> Objective:
        # The teacher's texts are cached for as long as the DataModule may show their prompts again.
        teacher = Teacher(self.teacher, remembered=getattr(self.data, "reuse_span", 0))
        objective: Objective
        if teacher.resamples:
            objective = RewardObjective(self, Reward(self.teacher.resampler.scorers), teacher=teacher)
        else:
            objective = Imitation(self, teacher)
        if self.ban:
            return CountingBans(objective, self.ban)
        return objective

    def task_of(self, data: PromptDataModule, callbacks: Sequence[Callback]) -> dict[str, Any]:  # type: ignore[override]
        if not (self.spec.system or self.teacher.guides):
            raise UserError("a student needs a teacher, as in --model.guides '[runs/mood:positive]' or --model.system.")
        if self.spec.system and not self.uses_template(data):
            raise UserError(f"model.system needs a chat model, and {self.lm.name} is not read as one.")
        # A guide may read positions past a text's end, and the LM's context must hold those too.
        lookahead = max((preferences.lookahead for preferences in self.teacher.preferences), default=0)
        new_tokens = sampler_among(callbacks).tokens + lookahead
        data.room = Room(new_tokens, "--rollouts.tokens", self.spec.system)
        return super().task_of(data, callbacks)

    def fingerprint(self) -> dict[str, str]:
        return {**super().fingerprint(), "teacher": digest(self.teacher.fingerprints())}
