"""From what a user asks to be judged, to the judges."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from steerlet.data.rules import Rule, as_system_prompt
from steerlet.errors import UserError
from steerlet.evaluation import judges
from steerlet.evaluation.baselines import instruction_for
from steerlet.evaluation.checker import Checker
from steerlet.evaluation.comparison import Panel
from steerlet.evaluation.damage import Damage
from steerlet.evaluation.measures import Hits
from steerlet.evaluation.settings import FLUENCY_LM, DamageSettings
from steerlet.generation.generator import Generator
from steerlet.lm.loading import load_lm
from steerlet.locations import without_path
from steerlet.networks.text_models import Embedder


@dataclass(frozen=True)
class Judging:
    """What is to be judged. `judge` is a model's name, or a function that says which of some texts are on target."""

    rules: Sequence[Rule] = ()
    target: str | None = None
    topic: str | None = None
    judge: Any = None
    fluency_lm: str | None = FLUENCY_LM
    damage: DamageSettings = field(default_factory=DamageSettings)
    device: str | None = None
    trust_remote_code: bool = False

    def __post_init__(self) -> None:
        if self.target and self.topic:
            raise UserError("give a target for a classifier to judge, or a topic, not both.")
        if self.judge and not (callable(self.judge) or self.target or self.topic):
            raise UserError("say what the judge is to look for, with --target LABEL or --topic NAME.")

    @property
    def instruction(self) -> str:
        """The system prompt that asks for all that is judged."""
        lines = [as_system_prompt(self.rules)]
        if self.target:
            lines.append(instruction_for(self.target, is_topic=False))
        if self.topic:
            lines.append(instruction_for(self.topic, is_topic=True))
        return "\n".join(line for line in lines if line)

    @property
    def _behaviour(self) -> str:
        """What the verdict calls being on target."""
        if self.topic:
            return f"being about {self.topic}"
        if self.target:
            return f"being {self.target}"
        return "being on target"

    @property
    def _judge_name(self) -> str:
        """The model that judges the target or the topic."""
        if self.judge:
            return self.judge
        return judges.TOPIC_JUDGE if self.topic else judges.SENTIMENT_JUDGE

    def _hits(self) -> Hits | None:
        if callable(self.judge):
            return lambda texts: [bool(hit) for hit in self.judge(texts)]
        if self.topic:
            by_topic = judges.TopicJudge(self._judge_name, [self.topic], self.device)
            return judges.hits_of(by_topic, self.topic)
        if self.target:
            return judges.label_hits(self._judge_name, self.target, self.device)
        return None

    def _facts(self) -> dict[str, Any]:
        """What the report says of the judges."""
        facts = {}
        if self.fluency_lm:
            facts["Perplexity under"] = without_path(self.fluency_lm)
        if (self.target or self.topic) and not callable(self.judge):
            facts["On target means"] = str(self.target or self.topic)
            facts["Judge"] = without_path(self._judge_name)
        return facts

    def panel(self, plain: Generator) -> Panel:
        """Load the judges."""
        checker = Checker(self.rules, self.device, self.trust_remote_code) if self.rules else None
        hits = self._hits()
        fluency = load_lm(self.fluency_lm, device=self.device, precision="fp32") if self.fluency_lm else None
        damage = None
        embedder = None
        if self.damage.damage:
            damage = Damage(self.damage, plain, fluency, self.device)
            embedder = damage.embedder
        elif self.damage.subject_judge:
            embedder = Embedder(self.damage.subject_judge, self.device)
        return Panel(checker, hits, self._behaviour, fluency, embedder, damage, self._facts())
