"""Documents as triplets of sentences. Each inner sentence is a middle once an epoch, between ends drawn anew."""

from collections.abc import Iterable, Iterator
from dataclasses import asdict
from typing import Any

import datasets
import numpy as np
import torch

from steerlet.data.documents import Document, SkipCounter
from steerlet.data.outline import Splitter, Unit
from steerlet.datamodules.loaders import Batch
from steerlet.datamodules.order import Example
from steerlet.datamodules.sentences import SentenceDataModule
from steerlet.errors import require_at_least
from steerlet.guides.time_control.encoder import MIN_SENTENCES
from steerlet.guides.time_control.sentence_features import SentenceReader
from steerlet.keys import integer, uniforms


class TripletDataModule(SentenceDataModule):
    noun = "triplets"
    #: How many sentences before the middle a batch holds as well, for the objective that needs them.
    history = 0

    def __init__(
        self,
        unit: Unit = "sentence",
        language: str = "en",
        max_tokens: int = 64,
        reach: int | None = None,
        **kwargs: Any,
    ) -> None:
        """The documents.

        Args:
            unit: What gets a latent: a sentence, or a whole section, as for the turns of a dialogue.
            language: The code of the language whose rules split sentences.
            max_tokens: The encoder reads a sentence's first so many tokens.
            reach: The farthest that a triplet's ends are from its middle. By default, anywhere in the document.
        """
        require_at_least(1, "data", max_tokens=max_tokens, reach=reach)
        super().__init__(**kwargs)
        self.splitter, self.max_tokens, self.reach = Splitter(unit, language), max_tokens, reach
        numbers = dict.fromkeys(("start", "count", "middle"), datasets.Value("int32"))
        self.features = {"piece": datasets.Value("string"), **numbers}

    def connect(self, module: Any) -> None:
        self.read_by(SentenceReader(module.lm, self.splitter, self.max_tokens))
        self.history = getattr(module, "history", 0)

    def cut_settings(self) -> dict[str, Any]:
        assert self.reader
        return {"reader": self.reader.key, **asdict(self.splitter)}

    def fix_too_short(self) -> str:
        return (
            f"A document needs {MIN_SENTENCES} {self.splitter.unit}s. Check --data.unit; in a .txt file, "
            "--data.text_unit says what a document is."
        )

    def cut(self, documents: Iterable[Document], tally: SkipCounter) -> Iterator[Example]:
        for found in self.featured(documents):
            count = len(found.outline)
            tally[f"documents too short for a triplet (under {MIN_SENTENCES} {self.splitter.unit}s) skipped"] += (
                count < MIN_SENTENCES
            )
            shared = {"document": found.identity, "piece": found.piece, "start": found.start, "count": count}
            yield from ({**shared, "id": integer(found.identity, b), "middle": b} for b in range(1, count - 1))

    def _places(self, example: Example, key: int) -> list[int]:
        """a < b < c, and then the sentences before b, of which those before the document's start are negative."""
        b, reach = example["middle"], self.reach or example["count"]
        back, on = uniforms((key,), 2) * [min(b, reach), min(example["count"] - 1 - b, reach)]
        return [b - 1 - int(back), b, b + 1 + int(on), *range(b - self.history, b)]

    def collate(self, examples: list[Example]) -> Batch:
        keys = [integer(self.seed, "triplet", example["id"], example["epoch"]) for example in examples]
        places = np.array([self._places(example, key) for example, key in zip(examples, keys, strict=True)])
        assert self.store
        rows = self.store.gather(
            (e["piece"], e["start"] + own.clip(0)) for e, own in zip(examples, places, strict=True)
        )
        return {
            "keys": keys,
            "features": torch.from_numpy(np.stack(rows)),
            "places": torch.from_numpy(places),
            "counts": torch.tensor([example["count"] for example in examples]),
            "documents": torch.tensor([example["document"] for example in examples]),
        }
