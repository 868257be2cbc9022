"""What an objective is, and what it may ask of the module whose part it is."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

from torch import Tensor

from steerlet.callbacks.sampler import Sampler, ScoredReply
from steerlet.datamodules.loaders import Batch as Examples
from steerlet.guides.adapter import Adapter
from steerlet.lm.frozen import FrozenLM
from steerlet.lm.replies import Reply

Samples = list[list[ScoredReply]]


class Student(Protocol):
    """The LM under the adapter that is being trained."""

    @property
    def sampler(self) -> Sampler: ...

    @property
    def reading_lm(self) -> FrozenLM:
        """The plain LM, in the precision of training."""

    @property
    def writing_lm(self) -> FrozenLM:
        """The plain LM, in the precision of sampling."""

    def guide_as_it_is(self, weight: float) -> Adapter:
        """A copy of the adapter, to sample with."""

    def adapted(self, weight: float) -> AbstractContextManager[None]:
        """Meanwhile `reading_lm` runs under the adapter at that weight, and autograd reaches the adapter."""

    def mean_over_ranks(self, total: Tensor, count: Tensor) -> Tensor: ...


class Losses(NamedTuple):
    """What an objective makes of a batch. Each loss is a mean, such that the ranks' mean is that of their whole batch.

    Attributes:
        loss: What is to be learned.
        tokens: How many tokens that was taken over.
        kl: KL(adapter ‖ what it starts from), where that is a term of the loss.
        metrics: Whatever else is to be logged.
    """

    loss: Tensor
    tokens: int
    kl: Tensor | None = None
    metrics: dict[str, Tensor] | None = None


class Objective:
    """`weight` is the adapter's, where a method is given one: ±1 in training, and its chosen strength when held out."""

    #: How many training batches are sampled for at once
    batches_in_a_round = 1
    #: The signs of the weights at which the adapter learns, in turn
    signs: Sequence[int] = (1,)

    def __init__(self, student: Student) -> None:
        self.student = student

    def training_samples(self, examples: Examples, weight: float) -> Samples:
        raise NotImplementedError

    def held_out_samples(self, examples: Examples, weight: float) -> Samples:
        raise NotImplementedError

    def losses(self, batch: Examples, weight: float) -> Losses:
        """From the batch's `samples`."""
        raise NotImplementedError

    def held_out_values(self, batch: Examples, weight: float) -> Tensor:
        """[examples, columns]"""
        raise NotImplementedError

    def metrics(self, values: Tensor) -> dict[str, Tensor]:
        """From the `held_out_values` of a whole split. They include `loss`."""
        raise NotImplementedError

    def check(self, values: Tensor) -> None:
        """Refuse to write a guide, where validation shows that there is nothing to learn."""

    def per_token(self, losses: Tensor) -> Tensor:
        """Their sum, over the tokens that a rank has on average. Its own count would make ranks weigh unequally."""
        count = losses.new_tensor(len(losses))
        return losses.sum() / self.student.mean_over_ranks(count, count.new_ones(()))


def replies_at(samples: Samples, place: int) -> list[Reply]:
    """Each example's reply at that place among its samples."""
    return [group[place].reply for group in samples]
