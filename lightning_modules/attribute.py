"""PPLM's discriminator: one linear layer, trained on cached features, of labelled texts or of preference pairs."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from lightning.pytorch import Callback
from torch import Tensor, nn

from steerlet.console import notice
from steerlet.datamodules.labelled import LabelledDataModule
from steerlet.errors import UserError, require_at_least
from steerlet.evaluation.held_out import HeldOut
from steerlet.guides.pplm.classification import classification_metrics, confusion_rows, preference_metrics
from steerlet.guides.pplm.head import Attribute, AttributeSpec, reward_of
from steerlet.guides.standardised import moments
from steerlet.lightning_modules.base import FrozenLmModule
from steerlet.lm.loading import Model
from steerlet.migrations import migrate_labels
from steerlet.models.settings import DEFAULT_LM


class AttributeHead(FrozenLmModule):
    """The module that trains a head: a linear classifier on the frozen LM's pooled states (Dathathri et al., 2020).

    An LM's features differ in scale by orders of magnitude, so the layer learns on standardised ones. The export
    folds that into the weights, and is a plain linear layer again.
    """

    default_lr = 2e-3
    usage = 'generate --attribute {} --prompt "Some text"'
    mean: Tensor  # [width], as is the scale: the features' moments
    scale: Tensor
    weights: Tensor  # [labels]: how much each label counts in the loss

    def __init__(
        self,
        lm: Model = DEFAULT_LM,
        class_weights: Literal["balanced"] | dict[str, float] | None = None,
        trust_remote_code: bool = False,
        **kwargs: Any,
    ) -> None:
        """The LM and its head.

        Args:
            lm: The frozen causal LM: a Hugging Face id or a folder. The head will steer this LM alone.
            class_weights: `balanced` makes every label count alike in the loss. Or give some, as in {toxic: 3}.
            trust_remote_code: Let code that comes with the model run.
        """
        super().__init__(**kwargs)
        self.hold(lm, trust_remote_code)
        if not self.lm.has_keys_and_values:
            notice(
                f"{self.lm.name} has no cache of keys and values for PPLM. Its head will steer by --method weighted."
            )
            self.usage += " --method weighted"
        self.class_weights = class_weights
        self.held_out = HeldOut(lambda values: classification_metrics(values, self.weights))
        self.register_buffer("mean", torch.zeros(self.lm.width))
        self.register_buffer("scale", torch.ones(self.lm.width))

    def task_of(self, data: LabelledDataModule, callbacks: Sequence[Callback]) -> dict[str, Any]:  # type: ignore[override]
        counts = data.label_counts
        task: dict[str, Any] = {"labels": list(counts), "counts": list(counts.values()), "max_tokens": data.max_tokens}
        # A user's own DataModule need not have the other attributes.
        if getattr(data, "has_chats", False):
            task["context"] = "template" if self.uses_template(data) else "text"
            task["pairs"] = data.corpus.first.is_pair
        class_names = getattr(data, "class_names", None)
        if class_names:
            task["numbered"] = class_names
        return task

    def build(self, labels: list[str], counts: list[int], max_tokens: int, **spec_fields: Any) -> None:  # type: ignore[override]
        bos_tokens = 0 if self.tokens.bos is None else 1
        self.lm.check_room(bos_tokens, max_tokens, "a text's start", "Lower --data.max_tokens.")
        self.spec = AttributeSpec(self.lm.name, self.lm.fingerprint, labels, self.lm.width, max_tokens, **spec_fields)
        if self.spec.context == "template":
            self.usage += " --chat"
        if self.spec.pairs:
            self.held_out = HeldOut(preference_metrics)
        self.head = nn.Linear(self.lm.width, len(labels))
        nn.init.zeros_(self.head.weight)
        nn.init.zeros_(self.head.bias)
        self.register_buffer("weights", self._label_weights(torch.tensor(counts)), persistent=False)

    def _label_weights(self, counts: Tensor) -> Tensor:
        """Each label's weight in the loss, from its count of training rows. Their mean over the rows is 1."""
        weights = torch.ones(len(counts))
        if isinstance(self.class_weights, dict):
            for label, weight in self.class_weights.items():
                require_at_least(0, "model", class_weights=weight)
                weights[self.guide().index(str(label))] = weight
        elif self.class_weights:  # It is "balanced".
            weights = 1 / counts
        if not weights.any():
            raise UserError("model.class_weights are all 0, which leaves nothing to learn.")
        return weights * counts.sum() / (weights * counts).sum()

    def guide(self) -> Attribute:
        """The head for raw features: W (x − mean) / scale + b = (W / scale) x + (b − (W / scale) mean)."""
        weight = self.head.weight.detach() / self.scale  # [labels, width]
        bias = self.head.bias.detach() - weight @ self.mean
        folded = nn.Linear(self.lm.width, len(self.spec.labels))
        folded.load_state_dict({"weight": weight, "bias": bias})
        return Attribute(folded, self.spec, self.lm)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if self.task:
            migrate_labels(checkpoint, self.task)
        super().on_load_checkpoint(checkpoint)

    def on_fit_start(self) -> None:
        is_new = self.global_step == 0 and not self.mean.any()
        if is_new and hasattr(self.data, "some_features"):
            features = self.data.some_features().flatten(0, -2)  # [texts, width]: a pair is two texts.
            mean, scale = moments(features)
            self.mean.copy_(mean)
            self.scale.copy_(scale)

    def forward(self, batch: dict[str, Any]) -> Tensor:
        """The logits: [texts, labels], or for pairs [pairs, rejected or chosen reply, labels]."""
        standardised = (batch["features"] - self.mean) / self.scale
        return self.head(standardised).float()

    def training_step(self, batch: dict[str, Any], batch_idx: int) -> dict[str, Tensor]:
        logits = self(batch)
        if self.spec.pairs:
            return preference_metrics(reward_of(logits))
        labels = batch["labels"]
        losses = nn.functional.cross_entropy(logits, labels, self.weights, reduction="none")  # −w · log p(label | text)
        accuracy = (logits.argmax(-1) == labels).float().mean()
        # The weights have a mean of 1 over the corpus. Dividing by a batch's own would make ranks count unequally.
        return {"loss": losses.mean(), "accuracy": accuracy}

    def validation_step(self, batch: dict[str, Any], batch_idx: int) -> None:
        logits = self(batch)
        if self.spec.pairs:
            self.held_out.update(batch.get("rows"), reward_of(logits))
        else:
            self.held_out.update(batch.get("rows"), torch.cat([logits, batch["labels"][:, None]], dim=1))

    def on_test_end(self) -> None:
        if not self.spec.pairs:
            self.tables["confusion"] = confusion_rows(self.held_out.gathered, self.spec.labels)
