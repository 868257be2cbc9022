"""PPLM's discriminator: one linear layer, trained on cached features, of labelled texts or of preference pairs."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from lightning.pytorch import Callback
from torch import Tensor, nn

from steerlet.console import notice
from steerlet.errors import UserError, require_at_least
from steerlet.evaluation.held_out import HeldOut
from steerlet.guides.pplm.classification import classification_metrics, confusion_rows, preference_metrics
from steerlet.guides.pplm.head import Attribute, AttributeSpec
from steerlet.guides.standardised import moments
from steerlet.lightning_modules.base import FrozenLmModule
from steerlet.lm.loading import Model
from steerlet.migrations import migrate_labels
from steerlet.models.settings import DEFAULT_LM


class AttributeHead(FrozenLmModule):
    """An LM's features differ in scale by orders of magnitude, so the layer learns on standardised ones. The export
    folds that into the weights, and is a plain linear layer again.
    """

    default_lr = 2e-3
    usage = 'generate --attribute {} --prompt "Some text"'
    mean: Tensor
    scale: Tensor
    weights: Tensor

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

    def task_of(self, data: Any, callbacks: Sequence[Callback]) -> dict[str, Any]:
        found = data.label_counts
        task = {"labels": list(found), "counts": list(found.values()), "max_tokens": data.max_tokens}
        if getattr(data, "has_chats", False):
            task.update(context="template" if self.uses_template(data) else "text", pairs=data.corpus.first.is_pair)
        if numbered := getattr(data, "class_names", None):
            task["numbered"] = numbered
        return task

    def build(self, labels: list[str], counts: list[int], max_tokens: int, **more: Any) -> None:  # type: ignore[override]
        self.lm.check_room(int(self.tokens.bos is not None), max_tokens, "a text's start", "Lower --data.max_tokens.")
        self.spec = AttributeSpec(self.lm.name, self.lm.fingerprint, labels, self.lm.width, max_tokens, **more)
        self.usage += " --chat" * (self.spec.context == "template")
        if self.spec.pairs:
            self.held_out = HeldOut(preference_metrics)
        self.head = nn.Linear(self.lm.width, len(labels))
        nn.init.zeros_(self.head.weight)
        nn.init.zeros_(self.head.bias)
        sizes, weights = torch.tensor(counts), torch.ones(len(labels))
        if isinstance(self.class_weights, dict):
            for label, weight in self.class_weights.items():
                require_at_least(0, "model", class_weights=weight)
                weights[self.guide().index(str(label))] = weight
        elif self.class_weights:
            weights = 1 / sizes
        if not weights.any():
            raise UserError("model.class_weights are all 0, which leaves nothing to learn.")
        self.register_buffer("weights", weights * sizes.sum() / (weights * sizes).sum(), persistent=False)

    def guide(self) -> Attribute:
        plain = nn.Linear(self.lm.width, len(self.spec.labels))
        weight = self.head.weight.detach() / self.scale
        plain.load_state_dict({"weight": weight, "bias": self.head.bias.detach() - weight @ self.mean})
        return Attribute(plain, self.spec, self.lm)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if self.task:
            migrate_labels(checkpoint, self.task)
        super().on_load_checkpoint(checkpoint)

    def on_fit_start(self) -> None:
        if self.global_step == 0 and not self.mean.any() and hasattr(self.data, "some_features"):
            mean, scale = moments(self.data.some_features().flatten(0, -2))
            self.mean.copy_(mean)
            self.scale.copy_(scale)

    def forward(self, batch: dict[str, Any]) -> Tensor:
        return self.head((batch["features"] - self.mean) / self.scale).float()

    def training_step(self, batch: dict[str, Any], batch_idx: int) -> dict[str, Tensor]:
        if self.spec.pairs:
            return preference_metrics(self(batch).diff()[..., 0])
        logits, labels = self(batch), batch["labels"]
        # The weights have a mean of 1 over the corpus. Dividing by a batch's own would make ranks count unequally.
        loss = nn.functional.cross_entropy(logits, labels, self.weights, reduction="none").mean()
        return {"loss": loss, "accuracy": (logits.argmax(-1) == labels).float().mean()}

    def validation_step(self, batch: dict[str, Any], batch_idx: int) -> None:
        logits = self(batch)
        values = logits.diff()[..., 0] if self.spec.pairs else torch.cat([logits, batch["labels"][:, None]], dim=1)
        self.held_out.update(batch.get("rows"), values)

    def on_test_end(self) -> None:
        if not self.spec.pairs:
            self.tables["confusion"] = confusion_rows(self.held_out.gathered, self.spec.labels)
