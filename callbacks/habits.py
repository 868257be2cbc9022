"""What a voice found: the LM's habits beside the writer's, as a page, as W&B tables, and as a list to ban."""

from pathlib import Path
from typing import Any

from steerlet import spacing
from steerlet.callbacks.media import is_wandb, log_table, media_loggers
from steerlet.callbacks.samples import SteeredSamples
from steerlet.console import notice
from steerlet.evaluation.report import Passage, Report, Table, Texts
from steerlet.guides.voice.habits import Phrase, Usage
from steerlet.locations import without_path
from steerlet.storage import write_text

REPORT, OVERUSED = "voice.html", "overused.txt"
_LISTED, _SHOWN, _PIECES_READ = 200, 40, 4096
_FORMATS = {"phrase": "", "writer": ".2f", "before": ".2f", "after": ".2f"}
_RATES = "In 1,000 words. `before` is in the LM's training replies, and `after` in {} steered ones, so it is rough."


class Habits(SteeredSamples):
    """The writer's own words and the replies quote the corpus, so they go to W&B only with `upload`."""

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        super().on_validation_end(trainer, pl_module)
        if not trainer.sanity_checking and trainer.is_global_zero:
            self._report(trainer, pl_module)

    def _report(self, trainer: Any, module: Any) -> None:
        decode, budget, guide = module.tokens.decode, module.budget(), module.guide()
        writer = Usage.of([decode(list(map(int, x["tokens"]))) for x in module.data.some_examples(_PIECES_READ)])
        before = Usage.of(*([decode(reply[part]) for reply in module.plain_replies] for part in (1, 0)))
        asked, rows = [decode(prompt.for_scorers) for prompt in budget.prompts], range(len(budget.prompts))
        plain, steered = ([decode(x.ids) for x in budget.replies(own, rows, budget.tokens)] for own in ([], [guide]))
        overused, after = before.beyond(writer, _LISTED), Usage.of(steered)

        def table(title: str, phrases: list[Phrase]) -> Table:
            usages = {"writer": writer, "before": before, "after": after}
            found = [
                {"phrase": spacing.joined(x), **{name: one.rate(x) for name, one in usages.items()}} for x in phrases
            ]
            return Table(title, found[:_SHOWN], _FORMATS, _RATES.format(len(steered)))

        tables = {
            "overused": table("Overused", overused),
            "underused": table("Underused", writer.beyond(before, _SHOWN)),
        }
        fresh = {"The writer": writer, "New plain replies": Usage.of(plain), "New steered replies": after}
        totals = [{"text": name, "rate": usage.rate(*overused)} for name, usage in fresh.items()]
        note = f"The {len(overused)} of {OVERUSED}, in 1,000 words. The voice took part in choosing them."
        whole = Table("All overused phrases", totals, {"text": "", "rate": ".1f"}, note)
        pairs = zip(asked, plain, steered, strict=True)
        sides = [[Passage("plain", f"{x} ", [(y, 0)]), Passage("voice", f"{x} ", [(z, 0)])] for x, y, z in pairs]
        facts, folder = (
            {"LM": without_path(module.lm.name), "Step": trainer.global_step},
            Path(trainer.default_root_dir),
        )
        Report("A voice", facts, [whole, *tables.values(), Texts("Replies", sides[:8])]).write(folder / REPORT)
        write_text(folder / OVERUSED, "".join(f"{spacing.joined(phrase)}\n" for phrase in overused))
        for logger in media_loggers(trainer):
            for name, one in {**tables, "overused_in_all": whole}.items():
                if one.rows and (self.upload or name != "underused" or not is_wandb(logger)):
                    log_table(logger, name, one.rows, trainer.global_step)
        told = ", ".join(row["phrase"] for row in tables["overused"].rows[:8]) or "nothing often enough to list"
        notice(f"Beside this writer, the LM overuses: {told}. See {folder / REPORT} and {folder / OVERUSED}.")
