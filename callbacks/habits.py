"""What a voice found: the LM's habits beside the writer's, as a page, as W&B tables, and as a list to ban."""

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
_LISTED = 200
_SHOWN = 40
#: The LM's habits are found in so many plain replies, and are then counted in so many new ones.
_REPLIES_SEARCHED = 112
_REPLIES_COMPARED = 16
_FORMATS = {"phrase": "", "writer": ".2f", "before": ".2f", "after": ".2f"}
_RATES = "In 1,000 words. `before` is in {} plain replies, and `after` in {} steered ones, so it is rough."


class VoicingModule(SteeringModule, Protocol):
    @property
    def sampler(self) -> Sampler: ...

    @property
    def writing_lm(self) -> FrozenLM: ...

    @property
    def some_pieces(self) -> list[Ids]: ...


class _Written(NamedTuple):
    requests: list[str]
    plain: list[str]
    steered: list[str]


class Habits(SteeredSamples):
    """The writer's own words and the replies quote the corpus, so they go to W&B only with `upload`."""

    #: The plain LM's replies, which are the same at every validation
    _plain: list[str] | None = None

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_validation_end(trainer, pl_module)
        if not trainer.sanity_checking:
            module = cast(VoicingModule, pl_module)
            voice = module.guide_at(1)  # Under FSDP, every rank takes part in this.
            together(trainer, lambda: self._report(trainer, module, voice) if trainer.is_global_zero else None)

    def _replies(self, module: VoicingModule, prompts: list[Prompt], guide: LinearGuide | None) -> list[str]:
        lm = module.writing_lm
        room = (lm.limit or 2**30) - module.sampler.tokens
        contexts = [lm.tokens.last(prompt.context(lm.tokens), room) for prompt in prompts]
        keys = [[(self.seed, "habits", row)] for row in range(len(prompts))]
        return [lm.tokens.decode(reply.ids) for (reply,) in module.sampler.write(lm, contexts, keys, guide)]

    def _write(self, module: VoicingModule, voice: LinearGuide) -> _Written:
        prompts = module.shown_prompts(_REPLIES_COMPARED + _REPLIES_SEARCHED)
        notice("Writing replies for the voice's report.")
        self._plain = self._plain or self._replies(module, prompts, None)
        steered = self._replies(module, prompts[:_REPLIES_COMPARED], voice)
        return _Written([prompt.text for prompt in prompts], self._plain, steered)

    def _report(self, trainer: Trainer, module: VoicingModule, voice: LinearGuide) -> None:
        requests, plain, steered = self._write(module, voice)
        writer = Usage.of([module.lm.tokens.decode(ids) for ids in module.some_pieces])
        before = Usage.of(plain[_REPLIES_COMPARED:], requests[_REPLIES_COMPARED:])
        after = Usage.of(steered)
        overused = before.beyond(writer, _LISTED)

        def table(title: str, phrases: list[Phrase]) -> Table:
            rows = []
            for phrase in phrases[:_SHOWN]:
                rates = {"writer": writer.rate(phrase), "before": before.rate(phrase), "after": after.rate(phrase)}
                rows.append({"phrase": spacing.joined(phrase), **rates})
            return Table(title, rows, _FORMATS, _RATES.format(_REPLIES_SEARCHED, _REPLIES_COMPARED))

        new_plain = Usage.of(plain[:_REPLIES_COMPARED])
        usages = {"The writer": writer, "New plain replies": new_plain, "New steered replies": after}
        totals = [{"text": name, "rate": usage.rate(*overused)} for name, usage in usages.items()]
        note = f"The {len(overused)} of {OVERUSED}, in 1,000 words."
        tables = {
            "overused_in_all": Table("All overused phrases", totals, {"text": "", "rate": ".1f"}, note),
            "overused": table("Overused", overused),
            "underused": table("Underused", writer.beyond(before, _SHOWN)),
        }
        sides = []
        for request, without, with_voice in zip(requests, plain, steered[:8], strict=False):
            opening = f"{request} "
            sides.append([Passage("plain", opening, [(without, 0)]), Passage("voice", opening, [(with_voice, 0)])])

        folder = Path(trainer.default_root_dir)
        facts = {"LM": without_path(module.lm.name), "Step": trainer.global_step}
        Report("A voice", facts, [*tables.values(), Texts("Replies", sides)]).write(folder / REPORT)
        write_text(folder / OVERUSED, "".join(f"{spacing.joined(phrase)}\n" for phrase in overused))
        self._log_tables(trainer, tables)
        told = ", ".join(row["phrase"] for row in tables["overused"].rows[:8]) or "nothing often enough to list"
        notice(f"Beside this writer, the LM overuses: {told}. See {folder / REPORT} and {folder / OVERUSED}.")

    def _log_tables(self, trainer: Trainer, tables: dict[str, Table]) -> None:
        for logger in media_loggers(trainer):
            for name, table in tables.items():
                is_private = name == "underused" and is_wandb(logger) and not self.upload
                if table.rows and not is_private:
                    log_table(logger, name, table.rows, trainer.global_step)
