"""The LM that guides are merged into, and what each format may change in it."""

from dataclasses import dataclass
from typing import Any, Literal, Self

from transformers import AutoConfig, AutoModelForMultimodalLM

from steerlet.errors import UserError
from steerlet.lm.frozen import FrozenLM
from steerlet.lm.low_rank import name_in, stores_transposed
from steerlet.models.adapters import base_of, import_peft
from steerlet.models.pretrained import pretrained
from steerlet.models.wrappers import lm_class_for, loses_its_wrapper
from steerlet.shipping.families import ALWAYS_TIED, NO_PEFT_ADAPTER, Family, family_name, family_of

Format = Literal["model", "adapter", "gguf", "control-vector"]
#: The formats that are one file for llama.cpp. The others are folders.
GGUF_FORMATS = ("gguf", "control-vector")
#: The formats that hold changes to the LM's weights, and so take any linear guide
WEIGHT_FORMATS: tuple[Format, ...] = ("model", "adapter", "gguf")


def stored_config(name: str, trust_remote_code: bool) -> Any:
    """The config of the whole checkpoint. A loaded LM may have only its text model's."""
    return pretrained(AutoConfig, base_of(name) or name, trust_remote_code)


def _quantisation(config: Any) -> str | None:
    """The name of the method that a checkpoint is quantised by, if it is."""
    for part in (config, config.get_text_config()):
        settings = getattr(part, "quantization_config", None)
        if settings:
            return settings.get("quant_method", "bitsandbytes")
    return None


def _obstacle(format: Format, name: str, config: Any) -> str | None:
    """Why an LM cannot be shipped in a format, as far as its files tell. It is None if it can."""
    if format != "model" and base_of(name):
        return f"{name} is an adapter itself, which this file would lack."
    if format == "model" and _quantisation(config):
        return f"{name} is quantised ({_quantisation(config)}), so no change can be added to its weights."
    if format == "adapter" and config.model_type in NO_PEFT_ADAPTER:
        return f"peft takes no adapter on the Mamba layers of the family {config.model_type}."
    if format in GGUF_FORMATS and not family_of(config).architecture:
        file = "a GGUF adapter" if format == "gguf" else "a control vector"
        return f"llama.cpp is not known to read {file} for the family {family_name(config)} rightly."
    return None


def check_format(format: Format, name: str, config: Any) -> None:
    """Refuse a format that the LM cannot be shipped in, and name those that work. No weights are loaded for this."""
    cause = _obstacle(format, name, config)
    if cause is None:
        if format == "adapter":
            import_peft("the check of --format adapter")
        return
    working = [f"--format {other}" for other in WEIGHT_FORMATS if _obstacle(other, name, config) is None]
    if not working:
        raise UserError(f"{cause} Train the guide on an LM that is no adapter, or whose base is not quantised.")
    raise UserError(f"{cause} Use {' or '.join(working)}.")


@dataclass(frozen=True)
class Base:
    """What a merge must know of its LM. It holds no weights.

    Attributes:
        config: As `stored_config` gives it.
        output_name: The name of the output layer's module.
        is_tied: Whether that layer's weights are the input embeddings.
        is_transposed: Whether its linear maps store [inputs, outputs], as GPT-2's do.
    """

    name: str
    config: Any
    output_name: str
    is_tied: bool
    is_transposed: bool

    @classmethod
    def of(cls, name: str, config: Any, lm: FrozenLM) -> Self:
        output = lm.model.get_output_embeddings()
        is_tied = output.weight is lm.model.get_input_embeddings().weight
        return cls(name, config, name_in(lm.model, output), is_tied, stores_transposed(lm.model))

    @property
    def family(self) -> Family:
        return family_of(self.config)

    @property
    def published_class(self) -> Any:
        """The auto class that loads all of the checkpoint, a tower too. A PEFT folder names its maps as that does."""
        if loses_its_wrapper(self.config):
            return AutoModelForMultimodalLM
        return lm_class_for(self.config)

    @property
    def _is_always_tied(self) -> bool:
        return self.config.get_text_config().model_type.startswith(ALWAYS_TIED)

    @property
    def loses_own_output_layer(self) -> bool:
        """Whether an engine would drop the LM's untied output layer, and so run another model, even with no guide."""
        return self._is_always_tied and not self.is_tied

    @property
    def llama_cpp_logit_factor(self) -> float:
        """The factor by which the logits of the LM's own GGUF file differ from the LM's.

        llama.cpp's converter folds Falcon-H1's multipliers into its tables. A tied one has only the embeddings' table,
        whose multiplier then takes the place of the output layer's.
        """
        if self.config.model_type == "falcon_h1" and self.is_tied:
            return self.config.embedding_multiplier / self.config.lm_head_multiplier
        return 1.0

    def keeps_output_layer(self, format: Format) -> bool:
        """Whether engines keep a change to the output layer in that format."""
        if self._is_always_tied or _obstacle(format, self.name, self.config):
            return False
        if format == "model":
            return not self.is_tied or self.family.can_be_untied
        if self.is_tied:  # An engine has no tensor of that name, or would change the embeddings too.
            return False
        if format == "adapter":
            return self.family.vllm_output_lora
        return "lm_head" in self.family.tensors
