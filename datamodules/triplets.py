"""Documents as triplets of sentences. Each inner sentence is a middle once an epoch, between ends drawn anew."""

from collections.abc import Iterable, Iterator
from dataclasses import asdict
from typing import Any

import datasets
import numpy as np
import torch

from steerlet.data.documents import Document, SkipCounter
from steerlet.data.outline import Splitter, Unit
from steerlet.datamodules.featured import HoldsLM
from steerlet.datamodules.loaders import ExampleBatch
from steerlet.datamodules.order import Example
from steerlet.datamodules.sentences import SentenceDataModule
from steerlet.errors import require_at_least
from steerlet.guides.time_control.encoder import MIN_SENTENCES
from steerlet.guides.time_control.sentence_features import SentenceReader
from steerlet.keys import integer, uniforms


class TripletDataModule(SentenceDataModule):
    """A batch has the `places` of each triplet's sentences in their document, and those sentences' `features`."""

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
        self.splitter = Splitter(unit, language)
        self.max_tokens = max_tokens
        self.reach = reach
        number = datasets.Value("int32")
        self.features = {
            "piece": datasets.Value("string"),
            "start": number,  # The row of the document's first sentence, in its piece of the store
            "count": number,  # How many sentences the document has
            "middle": number,
        }

    def connect(self, module: HoldsLM) -> None:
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
        for document in self.featured(documents):
            count = len(document.outline)
            if count < MIN_SENTENCES:
                tally[f"documents too short for a triplet (under {MIN_SENTENCES} {self.splitter.unit}s) skipped"] += 1
            for middle in range(1, count - 1):
                yield {
                    "id": integer(document.identity, middle),
                    "document": document.identity,
                    "piece": document.piece,
                    "start": document.start,
                    "count": count,
                    "middle": middle,
                }

    def _places(self, example: Example, key: int) -> list[int]:
        """The indices of a triplet's first, middle and last sentence, and then of the `history` before the middle.

        Those of the history are negative before the document's start.
        """
        middle = example["middle"]
        reach = self.reach or example["count"]
        sentences_before = min(middle, reach)
        sentences_after = min(example["count"] - 1 - middle, reach)
        draw_before, draw_after = uniforms((key,), 2)
        first = middle - 1 - int(draw_before * sentences_before)
        last = middle + 1 + int(draw_after * sentences_after)
        return [first, middle, last, *range(middle - self.history, middle)]

    def collate(self, examples: list[Example]) -> ExampleBatch:
        assert self.store
        keys = [integer(self.seed, "triplet", example["id"], example["epoch"]) for example in examples]
        places = np.array([self._places(example, key) for example, key in zip(examples, keys, strict=True)])
        wanted = []
        for example, example_places in zip(examples, places, strict=True):
            wanted.append((example["piece"], example["start"] + example_places.clip(min=0)))
        return {
            "keys": keys,
            "features": torch.from_numpy(np.stack(self.store.gather(wanted))),  # [examples, 3 + history, width]
            "places": torch.from_numpy(places),  # [examples, 3 + history]
            "counts": torch.tensor([example["count"] for example in examples]),
            "documents": torch.tensor([example["document"] for example in examples]),
        }
