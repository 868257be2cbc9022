"""A value guide inside a live `transformers` model, for its own `generate`. A `LogitsProcessor` gets no states."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from steerlet.errors import UserError
from steerlet.guides.value.guide import Value
from steerlet.lm.output_layer import OutputLayer
from steerlet.models.pretrained import weights_fingerprint, weights_of


@contextmanager
def hooked(model: Any, guide: Value) -> Iterator[None]:
    if weights_fingerprint(weights_of(model)) != guide.spec.fingerprint["weights"]:
        raise UserError(f"this value guide was trained on {guide.spec.lm}, and {model.name_or_path} is another model.")
    head = model.get_output_embeddings()
    network = guide.network.to(head.weight.device)
    factors = network.token_factors(OutputLayer(head.weight.detach())).T

    def shift(_: Any, given: tuple[Tensor], logits: Tensor) -> Tensor:
        with torch.autocast(logits.device.type, enabled=False):
            return logits.float() + given[0].float() @ network.down @ factors

    with head.register_forward_hook(shift):
        yield
