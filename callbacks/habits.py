"""A voice's report: the LM's habits beside the writer's, as a page, as W&B tables, and as a list to ban."""

from pathlib import Path
from typing import NamedTuple, Protocol, cast

from lightning.pytorch import LightningModule, Trainer

from steerlet import spacing
from steerlet.callbacks.media import is_wandb, log_table, media_loggers
from steerlet.callbacks.sampler import Sampler
from steerlet.callbacks.samples import SteeredSamples, SteeringModule
from steerlet.callbacks.sampling import together
from steerlet.console import notice
from steerlet.evaluation.report import Passage, Report, Table, Texts
from steerlet.generation.prompts import Prompt
from steerlet.guide_base.linear import LinearGuide
from steerlet.guides.voice.habits import Phrase, Usage
from steerlet.lm.frozen import FrozenLM
from steerlet.locations import without_path
from steerlet.storage import write_text
from steerlet.tokenization.tokens import Ids

REPORT = "voice.html"
OVERUSED = "overused.txt"
_PHRASES_IN_THE_LIST = 200
_PHRASES_IN_A_TABLE = 40
_PHRASES_IN_THE_NOTICE = 8
_REPLIES_SHOWN = 8
_NO_CONTEXT_LIMIT = 2**30
#: The LM's habits are found in so many plain replies, and are then counted in so many new ones.
_REPLIES_SEARCHED = 112
_REPLIES_COMPARED = 16
_FORMATS = {"phrase": "", "writer": ".2f", "before": ".2f", "after": ".2f"}
_RATES = "In 1,000 words. `before` is in {} plain replies, and `after` in {} steered ones, so it is rough."


class VoicingModule(SteeringModule, Protocol):
    """What a voice's report needs of a LightningModule."""

    @property
    def sampler(self) -> Sampler: ...

    @property
    def writing_lm(self) -> FrozenLM: ...

    @property
    def sampled_pieces(self) -> list[Ids]: ...


class _Replies(NamedTuple):
    """The first `_REPLIES_COMPARED` requests have a plain and a steered reply. The rest have only a plain one."""

    requests: list[str]
    plain: list[str]
    steered: list[str]


class _Usages(NamedTuple):
    """How often each body of text uses each phrase."""

    writer: Usage
    #: The plain replies in which the habits are found
    searched: Usage
    new_plain: Usage
    new_steered: Usage


def _phrase_table(title: str, phrases: list[Phrase], usages: _Usages) -> Table:
    rows = []
    for phrase in phrases[:_PHRASES_IN_A_TABLE]:
        rows.append(
            {
                "phrase": spacing.joined(phrase),
                "writer": usages.writer.rate(phrase),
                "before": usages.searched.rate(phrase),
                "after": usages.new_steered.rate(phrase),
            }
        )
    return Table(title, rows, _FORMATS, _RATES.format(_REPLIES_SEARCHED, _REPLIES_COMPARED))


def _totals_table(overused: list[Phrase], usages: _Usages) -> Table:
    rows = [
        {"text": "The writer", "rate": usages.writer.rate(*overused)},
        {"text": "New plain replies", "rate": usages.new_plain.rate(*overused)},
        {"text": "New steered replies", "rate": usages.new_steered.rate(*overused)},
    ]
    note = f"The {len(overused)} of {OVERUSED}, in 1,000 words."
    return Table("All overused phrases", rows, {"text": "", "rate": ".1f"}, note)


def _side_by_side(replies: _Replies) -> Texts:
    pairs = []
    for request, plain, steered in zip(replies.requests, replies.plain, replies.steered[:_REPLIES_SHOWN], strict=False):
        opening = f"{request} "
        pairs.append([Passage("plain", opening, [(plain, 0)]), Passage("voice", opening, [(steered, 0)])])
    return Texts("Replies", pairs)


class Habits(SteeredSamples):
    """Samples after each validation, and a report of the phrases that the LM uses more or less than the writer.

    The writer's own words and the replies quote the corpus, so they go to W&B only with `upload`.
    """

    #: The plain LM's replies, which are the same at every validation
    _plain: list[str] | None = None

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_validation_end(trainer, pl_module)
        if trainer.sanity_checking:
            return
        module = cast(VoicingModule, pl_module)
        voice = module.guide_at(1)  # Under FSDP, every rank takes part in this.

        def report_on_first_rank() -> None:
            if trainer.is_global_zero:
                self._report(trainer, module, voice)

        together(trainer, report_on_first_rank)

    def _reply_to(self, module: VoicingModule, prompts: list[Prompt], guide: LinearGuide | None) -> list[str]:
        lm = module.writing_lm
        context_tokens = (lm.limit or _NO_CONTEXT_LIMIT) - module.sampler.tokens
        contexts = [lm.tokens.last(prompt.context(lm.tokens), context_tokens) for prompt in prompts]
        keys = [[(self.seed, "habits", row)] for row in range(len(prompts))]
        groups = module.sampler.write(lm, contexts, keys, guide)  # [prompts][1]
        return [lm.tokens.decode(reply.ids) for (reply,) in groups]

    def _write_replies(self, module: VoicingModule, voice: LinearGuide) -> _Replies:
        prompts = module.shown_prompts(_REPLIES_COMPARED + _REPLIES_SEARCHED)
        notice("Writing replies for the voice's report.")
        if not self._plain:
            self._plain = self._reply_to(module, prompts, None)
        steered = self._reply_to(module, prompts[:_REPLIES_COMPARED], voice)
        return _Replies([prompt.text for prompt in prompts], self._plain, steered)

    def _report(self, trainer: Trainer, module: VoicingModule, voice: LinearGuide) -> None:
        """Report the phrases that the plain LM overuses beside the writer, and what the voice does to them."""
        replies = self._write_replies(module, voice)
        # Phrases are searched for in some plain replies and counted in others, or chance would inflate their counts.
        # The search is given the requests, since a phrase that only echoes its request is no habit.
        usages = _Usages(
            writer=Usage.of([module.lm.tokens.decode(ids) for ids in module.sampled_pieces]),
            searched=Usage.of(replies.plain[_REPLIES_COMPARED:], replies.requests[_REPLIES_COMPARED:]),
            new_plain=Usage.of(replies.plain[:_REPLIES_COMPARED]),
            new_steered=Usage.of(replies.steered),
        )
        overused = usages.searched.beyond(usages.writer, _PHRASES_IN_THE_LIST)
        underused = usages.writer.beyond(usages.searched, _PHRASES_IN_A_TABLE)
        tables = {
            "overused_in_all": _totals_table(overused, usages),
            "overused": _phrase_table("Overused", overused, usages),
            "underused": _phrase_table("Underused", underused, usages),
        }

        folder = Path(trainer.default_root_dir)
        facts = {"LM": without_path(module.lm.name), "Step": trainer.global_step}
        Report("A voice", facts, [*tables.values(), _side_by_side(replies)]).write(folder / REPORT)
        write_text(folder / OVERUSED, "".join(f"{spacing.joined(phrase)}\n" for phrase in overused))
        self._log_tables(trainer, tables)
        examples = "nothing often enough to list"
        if overused:
            examples = ", ".join(spacing.joined(phrase) for phrase in overused[:_PHRASES_IN_THE_NOTICE])
        notice(f"Beside this writer, the LM overuses: {examples}. See {folder / REPORT} and {folder / OVERUSED}.")

    def _log_tables(self, trainer: Trainer, tables: dict[str, Table]) -> None:
        for logger in media_loggers(trainer):
            for name, table in tables.items():
                is_private = name == "underused" and is_wandb(logger) and not self.upload
                if table.rows and not is_private:
                    log_table(logger, name, table.rows, trainer.global_step)
