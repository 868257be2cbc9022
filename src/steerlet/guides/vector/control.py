"""A control vector from llama.cpp or repeng, as a guide: h ← h + β vₗ after each layer l that it has a vector for."""

import os
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from steerlet.console import notice
from steerlet.errors import UserError
from steerlet.exports.cards import quoted
from steerlet.generation.contract import Batch
from steerlet.generation.options import Options
from steerlet.guide_base.linear import LinearGuide
from steerlet.guide_base.saved import Spec
from steerlet.lm.activations import Activations
from steerlet.lm.frozen import FrozenLM
from steerlet.lm.low_rank import Changes, summed
from steerlet.lm.residual import Vectors, adding, decoder_layers
from steerlet.models.pretrained import weights_fingerprint
from steerlet.shipping.control_vector import read_control_vector
from steerlet.storage import is_export

_GGUF_NAME = re.compile(r"(?P<file>.*\.gguf)(:[^/]*)?", re.IGNORECASE)


@dataclass(frozen=True)
class ControlVectorSpec(Spec):
    """What a control vector is. Its file names no LM, so `lm` and `fingerprint` are empty.

    Attributes:
        file: The name of that file, without its folder.
        layers: Those after which it adds a vector, counted from 0, in order.
    """

    file: str
    width: int
    layers: list[int]
    chat: bool = False


class LayerVectors(nn.Module):
    """A control vector's frozen weights. `vectors` is [layers of the spec, width]."""

    def __init__(self, vectors: Tensor) -> None:
        super().__init__()
        self.vectors = nn.Parameter(vectors, requires_grad=False)


def names_a_gguf_file(name: object) -> bool:
    """Whether that is FILE.gguf, with or without a weight."""
    if not isinstance(name, str | os.PathLike):
        return False
    match = _GGUF_NAME.fullmatch(os.fspath(name))
    return match is not None and not is_export(match["file"])


class ControlVector(LinearGuide):
    """A control vector, which steers any LM of its width that has its layers. Its weight is llama.cpp's scale."""

    kind = "control_vector"
    title = "a control vector"
    spec_type = ControlVectorSpec

    @classmethod
    def build(cls, spec: ControlVectorSpec) -> LayerVectors:  # type: ignore[override]
        return LayerVectors(torch.zeros(len(spec.layers), spec.width))

    @classmethod
    def from_gguf(cls, name: str | os.PathLike[str]) -> Self:
        path = Path(name).expanduser()
        if path.suffix.lower() != ".gguf":
            raise UserError(f"a control vector takes no label, so {name} is none. Give FILE.gguf or FILE.gguf:WEIGHT.")
        file = read_control_vector(path)
        vectors = torch.stack(list(file.vectors.values()))  # [layers, width]
        spec = ControlVectorSpec(
            lm="", fingerprint={}, file=path.name, width=vectors.shape[1], layers=list(file.vectors), chat=file.is_chat
        )
        return cls(LayerVectors(vectors), spec)

    @property
    def lm_name(self) -> str:
        raise UserError(f"the control vector {self.spec.file} does not say which LM it is for. Give that as --lm.")

    @property
    def fingerprint(self) -> Any:
        return [weights_fingerprint([self.network.vectors]), self.spec.layers]

    @property
    def about(self) -> str:
        return quoted(self.spec.file)

    def times(self, weight: float) -> Self:
        return type(self)(LayerVectors(weight * self.network.vectors), self.spec)

    def _check_shape(self, lm_name: str, model: Any) -> None:
        """Refuse an LM that it does not fit. llama.cpp would drop a vector past the last layer in silence."""
        spec = self.spec
        width = model.config.get_text_config().hidden_size
        last_layer = len(decoder_layers(model)) - 1
        advice = "Give the model that it was made for as --lm."
        if spec.width != width:
            raise UserError(
                f"the control vector {spec.file} has the width {spec.width}, and {lm_name} has {width}. {advice}"
            )
        if spec.layers[-1] > last_layer:
            raise UserError(
                f"the control vector {spec.file} has a direction for layer {spec.layers[-1]}, and {lm_name} has only "
                f"the layers 0 to {last_layer}. {advice}"
            )

        # The generators fill every layer from 1 on, unless asked for fewer. A file does not say which happened.
        has_no_gap = spec.layers == list(range(1, len(spec.layers) + 1))
        if has_no_gap and 1 < spec.layers[-1] < last_layer:
            notice(
                f"The control vector {spec.file} ends at layer {spec.layers[-1]}, and {lm_name} at layer {last_layer}. "
                "It may have been made for a shallower model."
            )

    def attach(self, lm: FrozenLM, options: Options) -> None:
        self._check_shape(lm.name, lm.model)
        self.network.to(lm.device)

    @contextmanager
    def hooked(self, model: Any) -> Iterator[None]:
        self._check_shape(model.name_or_path, model)
        with self.hook(model):
            yield

    def hook(self, model: Any) -> AbstractContextManager[Any]:
        return adding(model, self.vectors())

    def vectors(self, batch: Batch | None = None) -> Vectors:
        return dict(zip(self.spec.layers, self.network.vectors, strict=True))

    def changes(self, activations: Activations) -> Changes:
        return summed(activations.adding_after(layer, vector) for layer, vector in self.vectors().items())
