"""What adapters and vectors share: the sampler, the anchor, and choosing the strength of weight 1."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

from lightning.pytorch import Callback, LightningDataModule
from torch import Tensor

from steerlet.calibration.anchor import ANCHOR_KL, Anchor, AnchorReply
from steerlet.callbacks.sampler import Sampler
from steerlet.data.everyday import closed_requests
from steerlet.data.prompts import read_prompts
from steerlet.data.settings import Split
from steerlet.errors import UserError, require_at_least
from steerlet.generation.prompts import Prompt
from steerlet.guide_base.linear import LinearGuide
from steerlet.keys import digest
from steerlet.lightning_modules.base import FrozenLmModule
from steerlet.lm.frozen import FrozenLM
from steerlet.lm.loading import Model
from steerlet.lm.variants import in_precision
from steerlet.models.settings import DEFAULT_LM, Precision


class AnchoredModule(FrozenLmModule):
    """Trains a linear guide through the frozen LM, and holds it to that LM on the anchor's requests."""

    default_callback = Sampler
    #: How many training batches the sampler draws for at once
    batches_in_a_round = 1
    #: The guide's spec, which a subclass makes. Its `chat` says whether the guide learns in the chat template.
    spec: Any

    def __init__(
        self,
        lm: Model = DEFAULT_LM,
        keep: str | None = None,
        keep_kl: float | None = ANCHOR_KL,
        precision: Precision | None = None,
        trust_remote_code: bool = False,
        **kwargs: Any,
    ) -> None:
        """The LM, and what must not change.

        Args:
            lm: The frozen causal LM: a Hugging Face id or a folder.
            keep: A file of your own requests whose answers must not change. They join the built-in closed tasks.
            keep_kl: Weight 1 moves the answers to those by at most so many nats a token. null turns the anchor off.
            precision: Of the LM while the guide learns. By default bf16, on a GPU and on a CPU that is built for it.
            trust_remote_code: Let code that comes with a model run.
        """
        super().__init__(**kwargs)
        require_at_least(1e-4, "model", keep_kl=keep_kl)
        if keep and keep_kl is None:
            raise UserError("model.keep adds to the anchor, which --model.keep_kl null turns off. Leave one out.")
        self.requests_to_keep = []
        if keep:
            self.requests_to_keep = read_prompts(Path(keep).expanduser(), takes_conversations=True)
        self.keep_kl = keep_kl
        self.lm_precision = precision
        self.trust_remote_code = trust_remote_code
        self.hold(lm, trust_remote_code)
        self._anchor: Anchor | None = None
        self._template_variables: dict[str, Any] | None = None

    def connect(self, data: LightningDataModule, callbacks: Sequence[Callback] = ()) -> None:
        super().connect(data, callbacks)
        self._template_variables = getattr(data, "chat_template_kwargs", None)
        if self.requests_to_keep:
            self.anchor()  # So a request that cannot be kept is refused before training.

    def fingerprint(self) -> dict[str, str]:
        return {**super().fingerprint(), "requests to keep": digest(repr(self.requests_to_keep))}

    @property
    def sampler(self) -> Sampler:
        return cast(Sampler, self.generation_callback)

    def _for_replies(self, lm: FrozenLM) -> FrozenLM:
        """The LM with the stop tokens of a chat, where the guide learns in one."""
        return lm.for_chat if self.spec.chat else lm

    @property
    def reading_lm(self) -> FrozenLM:
        """The plain LM, in the precision of training."""
        return self._for_replies(self.running_lm)

    @property
    def writing_lm(self) -> FrozenLM:
        """The plain LM, in the precision of sampling."""
        if self.sampler.precision is None:
            return self.reading_lm
        return self._for_replies(in_precision(self.lm, self.sampler.precision))

    def anchor_requests(self, split: Split) -> list[str]:
        """The built-in requests whose answers must not change."""
        return closed_requests(split)

    def anchor(self) -> Anchor:
        """The anchor. It caches the LM's replies, so it is built anew when the LM's device or precision has changed."""
        lm = self.running_lm
        anchor = self._anchor
        if anchor is None or anchor.lm.model is not lm.model or anchor.device != lm.device:
            anchor = Anchor(lm, self.requests_to_keep, self.spec.chat, self._template_variables, self.anchor_requests)
            self._anchor = anchor
        return anchor

    def batch_number(self, batch_idx: int) -> int:
        """How many batches each rank has trained on. Lightning's own count begins again at a resume."""
        batches_in_a_step = self.trainer.accumulate_grad_batches
        return self.global_step * batches_in_a_step + batch_idx % batches_in_a_step

    def places_of_batch(self, batch_idx: int, count: int) -> range:
        """This rank's next `count` places in one endless sequence, which all ranks share."""
        earlier_batches = self.batch_number(batch_idx) * self.trainer.world_size + self.trainer.global_rank
        first = earlier_batches * count
        return range(first, first + count)

    def anchor_replies(self, batch_idx: int, count: int) -> list[AnchorReply]:
        """The `count` replies of the anchor that this rank trains on in this batch."""
        return self.anchor().for_training(self.places_of_batch(batch_idx, count))

    def rank_mean(self, value: Tensor) -> Tensor:
        """The mean of a value over the ranks, with no gradient."""
        return self.mean_over_ranks(value.detach(), value.new_ones(()))

    def choose_strength(self) -> None:
        """Set how strong the guide's weight 1 is. Every rank calls it, before each validation."""
        raise NotImplementedError

    def on_validation_start(self) -> None:
        if not self.trainer.sanity_checking:
            self.choose_strength()

    def guide_at(self, weight: float) -> LinearGuide:
        """The guide as it would be exported now, at that weight."""
        return self.guide().times(weight)

    def shown_prompts(self, count: int) -> list[Prompt]:
        """Up to `count` held-out prompts, for tables of samples and for trials of the guide's strength."""
        raise NotImplementedError
