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
from steerlet.data.prompts import read_prompts
from steerlet.datamodules.loaders import Batch as Examples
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

    def samples_for(self, examples: Examples, is_held_out: bool) -> list[list[ScoredReply]]:
        """Each example's replies, which it writes by the callback's `write`."""

    def unsharded(self) -> AbstractContextManager[None]:
        """Meanwhile its weights are whole on every rank."""


def _names(examples: Examples) -> list[tuple[int, int]]:
    """Each example's id, and the epoch in which it is met."""
    return list(zip(examples["ids"], examples["refreshes"], strict=True))


def _joined(batches: Sequence[Examples]) -> Examples:
    columns = [name for name, column in batches[0].items() if isinstance(column, list)]
    return {name: [value for batch in batches for value in batch[name]] for name in columns}


def _sampling_module(module: LightningModule) -> SamplingModule:
    if not isinstance(module, SamplingModule):
        raise UserError(f"a Sampler serves adapters and vectors, and {type(module).__name__} trains neither.")
    return module


class Sampler(ServedCallback):
    """It adds `samples` to each batch: a list of scored replies for each example."""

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
        #: The samples of the batches of this round, on all ranks
        self.round: dict[tuple[int, int], list[ScoredReply]] = {}

    def keys(self, examples: Examples, copies: int = 1) -> list[list[Key]]:
        """[examples][copies]"""
        return [[(self.seed, "reply", *name, copy) for copy in range(copies)] for name in _names(examples)]

    def write(
        self,
        lm: FrozenLM,
        contexts: list[Ids],
        keys: Sequence[Sequence[Key]],
        guide: Any = None,
        sampling: Sampling | None = None,
        tokens: int | None = None,
    ) -> list[list[Reply]]:
        """[contexts][copies], by the LM's default sampler unless another is given. A server writes plain replies."""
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
            return as_replies(batch, self.remote(lm).decode(batch, sampling or default_sampling(lm)))
        return write_replies(batch, [], sampling)

    def _batches_in_a_round(self, module: LightningModule) -> int:
        return _BATCHES_IN_A_SERVERS_ROUND if self.server else _sampling_module(module).batches_in_a_round

    def setup(self, trainer: Any, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit" and isinstance(trainer.datamodule, OrderedDataModule):
            trainer.datamodule.batches_ahead = self._batches_in_a_round(pl_module) - 1

    def _draw(
        self, trainer: Trainer, module: LightningModule, examples: Examples, is_held_out: bool
    ) -> list[list[ScoredReply]]:
        sampling = _sampling_module(module)
        with sampling.unsharded():  # A rank whose draw fails must leave no other waiting for its shard.
            return together(trainer, lambda: sampling.samples_for(examples, is_held_out))

    def _begin_round(self, trainer: Trainer, module: LightningModule, examples: Examples) -> None:
        """Every rank gets the samples of all, so that the first one's checkpoint holds them."""
        samples = self._draw(trainer, module, examples, is_held_out=False)
        own = dict(zip(_names(examples), samples, strict=True))
        self.round = {}
        for rank in range(trainer.world_size):
            self.round.update(trainer.strategy.broadcast(own, rank))

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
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
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if "ids" in batch:
            batch["samples"] = self._draw(trainer, pl_module, batch, is_held_out=True)

    on_test_batch_start = on_validation_batch_start

    def state_dict(self) -> dict[str, Any]:
        """A round's samples came from earlier weights, so a resumed run could not draw them again."""
        rows = []
        for name, samples in self.round.items():
            for reply, scores in samples:
                rows.append([*name, reply.context, reply.ids, list(scores)])
        return {"round": rows} if rows else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.round = {}
        for identity, epoch, context, ids, scores in state_dict["round"]:
            self.round.setdefault((identity, epoch), []).append(ScoredReply(Reply(context, ids), scores))


def sampler_among(callbacks: Sequence[Callback], default_tokens: int = _TOKENS) -> Sampler:
    """The one that a module will be served by. Under a plain Trainer, it may not have brought its own yet."""
    for callback in callbacks:
        if isinstance(callback, Sampler):
            return callback
    return Sampler(default_tokens)
