"""What an objective is, and what it may ask of the LightningModule that trains by it."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

from torch import Tensor

from steerlet.callbacks.sampler import Sampler, ScoredReply
from steerlet.datamodules.loaders import ExampleBatch
from steerlet.guides.adapter import Adapter
from steerlet.lm.frozen import FrozenLM
from steerlet.lm.replies import Reply

#: [examples][replies to that example]
Samples = list[list[ScoredReply]]


class Student(Protocol):
    """The LM under the adapter that is being trained."""

    @property
    def sampler(self) -> Sampler:
        """The callback that draws replies."""

    @property
    def reading_lm(self) -> FrozenLM:
        """The plain LM, in the precision of training."""

    @property
    def writing_lm(self) -> FrozenLM:
        """The plain LM, in the precision of sampling."""

    def current_adapter(self, weight: float) -> Adapter:
        """A copy of the adapter at that weight, to sample with."""

    def adapted(self, weight: float) -> AbstractContextManager[None]:
        """A context in which `reading_lm` runs under the adapter at that weight, and autograd reaches the adapter."""

    def mean_over_ranks(self, total: Tensor, count: Tensor) -> Tensor:
        """The sum of all ranks' `total`, divided by the sum of their `count`."""


class Losses(NamedTuple):
    """An objective's losses on a batch. Each is scaled so that its mean over ranks is that of their whole batch.

    Attributes:
        loss: The term that teaches the adapter.
        tokens: How many tokens that term was taken over.
        kl: KL(adapter ‖ the distribution that it starts from), where that is a second term of the loss.
        metrics: Whatever else is to be logged.
    """

    loss: Tensor
    tokens: int
    kl: Tensor | None = None
    metrics: dict[str, Tensor] | None = None


class Objective:
    """What an adapter learns from: the replies to draw for a batch, their losses, and the held-out metrics.

    The `weight` that a method takes is the adapter's: ±1 in training, and its chosen strength on held-out examples.
    """

    #: How many training batches are sampled for at once
    batches_in_a_round = 1
    #: The signs of the weights at which the adapter learns, in turn
    signs: Sequence[int] = (1,)

    def __init__(self, student: Student) -> None:
        self.student = student

    def training_samples(self, examples: ExampleBatch, weight: float) -> Samples:
        """The replies that `losses` needs. The sampler puts them into the batch as `samples`."""
        raise NotImplementedError

    def held_out_samples(self, examples: ExampleBatch, weight: float) -> Samples:
        """The replies that `held_out_values` needs. The sampler puts them into the batch as `samples`."""
        raise NotImplementedError

    def losses(self, batch: ExampleBatch, weight: float) -> Losses:
        """The losses of a training batch."""
        raise NotImplementedError

    def held_out_values(self, batch: ExampleBatch, weight: float) -> Tensor:
        """A row of measurements for each held-out example, [examples, columns]. The ranks' rows are then gathered."""
        raise NotImplementedError

    def metrics(self, values: Tensor) -> dict[str, Tensor]:
        """The metrics of a whole split, from its `held_out_values`. They include `loss`."""
        raise NotImplementedError

    def check(self, values: Tensor) -> None:
        """Refuse to write a guide, where the validation's `held_out_values` show that there is nothing to learn."""

    def per_token(self, losses: Tensor) -> Tensor:
        """The sum of `losses` [tokens], divided by the number of tokens that a rank has on average.

        Dividing by this rank's count would give a token more weight on a rank that has fewer.
        """
        count = losses.new_tensor(len(losses))
        mean_count = self.student.mean_over_ranks(count, count.new_ones(()))
        return losses.sum() / mean_count


def replies_at(samples: Samples, place: int) -> list[Reply]:
    """Each example's reply at that place among its samples."""
    return [group[place].reply for group in samples]
