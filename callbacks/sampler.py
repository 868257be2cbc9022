"""The generation callback of adapters and vectors. Their module says what is to be written, and the rules are here.

- A draw is keyed by the seed, its example, the epoch and its place among the example's copies.
- A reply has up to `tokens`, and is written in as many parts as memory asks for.
- What fails on one rank stops all of them before the batch is used.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple, Protocol, runtime_checkable

from lightning.pytorch import Callback, LightningModule, Trainer

from steerlet.callbacks.sampling import ServedCallback, together
from steerlet.callbacks.trained import data_of, first_of_type
from steerlet.data.prompts import read_prompts
from steerlet.datamodules.loaders import ExampleBatch
from steerlet.datamodules.ordered import OrderedDataModule
from steerlet.errors import DataError, UserError, require_at_least
from steerlet.generation.contract import Batch
from steerlet.keys import Key
from steerlet.lm.frozen import FrozenLM
from steerlet.lm.replies import Reply
from steerlet.models.settings import SERVER_PATIENCE, Precision, Sampling
from steerlet.replies.drawing import as_replies, default_sampling, write_replies
from steerlet.tokenization.tokens import Ids

#: A server is kept busy only by many requests at once.
_BATCHES_IN_A_SERVERS_ROUND = 4
_TOKENS = 32


class ScoredReply(NamedTuple):
    """A reply, and the numbers that were noted of it when it was drawn, such as its reward."""

    reply: Reply
    scores: Sequence[float] = ()


@runtime_checkable
class SamplingModule(Protocol):
    """What the callback needs of a LightningModule."""

    #: How many training batches are sampled for at once. Decoding is quicker in large batches.
    batches_in_a_round: int

    def samples_for(self, examples: ExampleBatch, is_held_out: bool) -> list[list[ScoredReply]]:
        """Each example's replies, which it writes by the callback's `write`."""

    def unsharded(self) -> AbstractContextManager[None]:
        """A context in which the module's weights are whole on every rank."""


def _names(examples: ExampleBatch) -> list[tuple[int, int]]:
    """Each example's id, and the epoch in which it is met."""
    return list(zip(examples["ids"], examples["epochs"], strict=True))


def _joined(batches: Sequence[ExampleBatch]) -> ExampleBatch:
    """Several batches as one, with those of their columns that are lists."""
    joined: ExampleBatch = {name: [] for name, column in batches[0].items() if isinstance(column, list)}
    for batch in batches:
        for name, column in joined.items():
            column.extend(batch[name])
    return joined


def _sampling_module(module: LightningModule) -> SamplingModule:
    if not isinstance(module, SamplingModule):
        raise UserError(f"a Sampler serves adapters and vectors, and {type(module).__name__} trains neither.")
    return module


class Sampler(ServedCallback):
    """What the LM writes during training.

    It adds `samples` to each batch: a list of scored replies for each example.
    """

    def __init__(
        self,
        tokens: int = _TOKENS,
        count: int = 4,
        seed: int = 0,
        precision: Precision | None = None,
        server: str | None = None,
        patience: float = SERVER_PATIENCE,
        prompts: str | None = None,
        plain_steps: int | None = None,
    ) -> None:
        """What the LM writes during training.

        Args:
            tokens: The longest reply.
            count: Replies to each prompt, where they are scored. They are each other's baseline.
            seed: Keys the draws.
            precision: Of the LM while it samples. By default, that in which it learns.
            server: The address of an inference server that runs the plain LM, which then writes in the adapter's place.
            patience: The seconds for which a server that fails is tried again.
            prompts: A file of requests like those that the voice will serve, for its report and its samples. By
                default, requests on the subjects of your texts.
            plain_steps: For so many steps a voice learns by likelihood alone, and from then on its own samples are
                negatives. By default, for 70% of the run.
        """
        require_at_least(1, tokens=tokens)
        require_at_least(2, count=count)
        require_at_least(0, plain_steps=plain_steps)
        self.tokens = tokens
        self.count = count
        self.seed = seed
        self.precision = precision
        self.plain_steps = plain_steps
        self.prompts = read_prompts(Path(prompts).expanduser(), takes_conversations=True) if prompts else []
        self.use_server("rollouts", server, patience)
        #: The samples of this round, the batches that were sampled for at once, on all ranks
        self.round: dict[tuple[int, int], list[ScoredReply]] = {}

    def keys(self, examples: ExampleBatch, copies: int = 1) -> list[list[Key]]:
        """The random key of each reply to draw, as [examples][copies]."""
        keys: list[list[Key]] = []
        for example_id, epoch in _names(examples):
            keys.append([(self.seed, "reply", example_id, epoch, copy) for copy in range(copies)])
        return keys

    def write(
        self,
        lm: FrozenLM,
        contexts: list[Ids],
        keys: Sequence[Sequence[Key]],
        guide: object = None,
        sampling: Sampling | None = None,
        tokens: int | None = None,
    ) -> list[list[Reply]]:
        """Replies as [contexts][copies], by the LM's default sampler unless another is given.

        `guide` is anything that keeps the guide contract. A server writes only the replies that have none.
        """
        batch = Batch(lm, contexts, keys, tokens or self.tokens)
        longest = max(map(len, contexts))
        if lm.limit and longest + batch.new_tokens > lm.limit:
            raise DataError(
                f"a prompt has {longest:,} tokens and {batch.new_tokens:,} are to follow, but the context of "
                f"{lm.name} holds {lm.limit:,}. Shorten one of them."
            )
        if guide is not None:
            return write_replies(batch, [guide], sampling)
        if self.server:
            token_ids = self.remote(lm).decode(batch, sampling or default_sampling(lm))
            return as_replies(batch, token_ids)
        return write_replies(batch, [], sampling)

    def _batches_in_a_round(self, module: LightningModule) -> int:
        if self.server:
            return _BATCHES_IN_A_SERVERS_ROUND
        return _sampling_module(module).batches_in_a_round

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        data = data_of(trainer)
        if stage == "fit" and isinstance(data, OrderedDataModule):
            data.batches_ahead = self._batches_in_a_round(pl_module) - 1

    def _draw(
        self, trainer: Trainer, module: LightningModule, examples: ExampleBatch, is_held_out: bool
    ) -> list[list[ScoredReply]]:
        sampling_module = _sampling_module(module)
        with sampling_module.unsharded():  # A rank whose draw fails must leave no other waiting for its shard.
            return together(trainer, lambda: sampling_module.samples_for(examples, is_held_out))

    def _begin_round(self, trainer: Trainer, module: LightningModule, examples: ExampleBatch) -> None:
        """Draw a round's samples. Every rank gets those of all, so that the first one's checkpoint holds them."""
        samples = self._draw(trainer, module, examples, is_held_out=False)
        drawn_here = dict(zip(_names(examples), samples, strict=True))
        self.round = {}
        for rank in range(trainer.world_size):
            self.round.update(trainer.strategy.broadcast(drawn_here, rank))

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: ExampleBatch, batch_idx: int
    ) -> None:
        if "ids" not in batch:  # Its replies are given, as a vector's labelled texts are.
            return
        following = batch.pop("following", [])
        if self._batches_in_a_round(pl_module) == 1:
            batch["samples"] = self._draw(trainer, pl_module, batch, is_held_out=False)
            return
        is_missing = any(name not in self.round for name in _names(batch))
        if trainer.strategy.reduce_boolean_decision(is_missing, all=False):
            self._begin_round(trainer, pl_module, _joined([batch, *following]))
        batch["samples"] = [self.round[name] for name in _names(batch)]

    def on_validation_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: ExampleBatch, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if "ids" in batch:
            batch["samples"] = self._draw(trainer, pl_module, batch, is_held_out=True)

    on_test_batch_start = on_validation_batch_start

    def state_dict(self) -> dict[str, Any]:
        """The round's samples. They came from earlier weights, so a resumed run could not draw them again."""
        rows = []
        for (example_id, epoch), samples in self.round.items():
            for reply, scores in samples:
                rows.append([example_id, epoch, reply.context, reply.ids, list(scores)])
        return {"round": rows} if rows else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.round = {}
        for example_id, epoch, context, ids, scores in state_dict["round"]:
            samples = self.round.setdefault((example_id, epoch), [])
            samples.append(ScoredReply(Reply(context, ids), scores))


def sampler_among(callbacks: Sequence[Callback], default_tokens: int = _TOKENS) -> Sampler:
    """The Sampler that will serve a module, or a default one: under a plain Trainer, it may not have been added yet."""
    sampler = first_of_type(callbacks, Sampler)
    if sampler is None:
        return Sampler(default_tokens)
    return sampler
