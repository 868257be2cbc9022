"""Which engines run a merged file as it was checked, and the command for each."""

from dataclasses import dataclass
from shlex import quote

from steerlet.models.names import split_revision
from steerlet.shipping.base import GGUF_FORMATS, Base, Format

#: What vLLM's --max-lora-rank takes, from its default on
_VLLM_RANKS = (16, 32, 64, 128, 256, 320, 512)
_GGUF_TYPES = {"float32": "f32", "bfloat16": "bf16", "float16": "f16"}


@dataclass(frozen=True)
class Shipment:
    """A merged file, as far as an engine's command depends on it.

    Attributes:
        changes_output: Whether it changes the output layer.
        rank: The largest among its changes.
        dtype: That of a whole model's weights.
    """

    base: Base
    format: Format
    changes_output: bool
    rank: int
    dtype: str | None

    @property
    def engines(self) -> list[str]:
        """The engines that run all of the file."""
        if self.format in GGUF_FORMATS:
            return ["llama.cpp"]  # Ollama takes neither an adapter nor a control vector.
        is_output_dropped = self.changes_output and not self.base.keeps_output_layer(self.format)
        if is_output_dropped or self.base.loses_own_output_layer:
            return ["transformers"]
        if self.format == "adapter":
            return self._engines_for_an_adapter()
        return self._engines_for_a_model()

    def _engines_for_an_adapter(self) -> list[str]:
        family = self.base.family
        engines = ["transformers"]
        if family.vllm_lora and self.rank <= _VLLM_RANKS[-1]:
            engines.append("vLLM")
        if family.sglang and not self.changes_output:
            engines.append("SGLang")
        return engines

    def _engines_for_a_model(self) -> list[str]:
        family = self.base.family
        engines = ["transformers"]
        if family.vllm:
            engines.append("vLLM")
        if family.sglang and self.dtype != "float32":  # Its attention kernels are for 16 bits.
            engines.append("SGLang")
        if family.architecture:
            engines += ["llama.cpp", "Ollama"]
        return engines

    @property
    def notes(self) -> list[str]:
        """What a user of those engines must know, beyond the commands."""
        factor = self.base.llama_cpp_logit_factor
        if factor == 1 or "llama.cpp" not in self.engines:
            return []
        return [
            f"llama.cpp's converter gives a tied Falcon-H1 logits that are {factor:.3g} times this LM's, with or "
            f"without a guide. To sample as the LM does from such a base, multiply the temperature by {factor:.3g}."
        ]

    def commands(self, lm: str, out: str) -> dict[str, str]:
        """Each engine's command, by the engine and any model name to ask it for.

        `lm` and `out` are what the reader calls the LM and the file.
        """
        if self.format == "gguf":
            return {"llama.cpp": f"llama-server --model BASE.gguf --lora {quote(out)}"}
        if self.format == "control-vector":
            return {"llama.cpp": f"llama-server --model BASE.gguf --control-vector {quote(out)}"}
        if self.format == "adapter":
            return self._commands_for_an_adapter(lm, out)
        return self._commands_for_a_model(out)

    def _commands_for_an_adapter(self, lm: str, out: str) -> dict[str, str]:
        repository, revision = split_revision(lm)
        arguments = repr(repository)
        model = quote(repository)
        if revision:
            arguments += f", revision={revision!r}"
            model += f" --revision {quote(revision)}"

        loaded = f"{self.base.published_class.__name__}.from_pretrained({arguments})"
        commands = {"transformers": f"peft.PeftModel.from_pretrained({loaded}, {out!r})"}
        # Both servers answer with the plain LM unless a request names the adapter in their own way.
        if "vLLM" in self.engines:
            command = f"vllm serve {model} --enable-lora --lora-modules steered={quote(out)}"
            if self.rank > _VLLM_RANKS[0]:
                max_rank = min(rank for rank in _VLLM_RANKS if rank >= self.rank)
                command += f" --max-lora-rank {max_rank}"
            if self.changes_output:
                command += " --enable-lora-embedding-modules"
            commands['vLLM, as the model "steered"'] = command
        if "SGLang" in self.engines:
            command = f"python -m sglang.launch_server --model-path {model} --served-model-name base"
            commands['SGLang, as the model "base:steered"'] = f"{command} --lora-paths steered={quote(out)}"
        return commands

    def _commands_for_a_model(self, out: str) -> dict[str, str]:
        # Each names the dtype. Left to itself, an engine rounds float32 to 16 bits, which may lose a small change.
        assert self.dtype
        converted = quote(f"{out}.model.gguf")
        convert = f"python convert_hf_to_gguf.py {quote(out)} --outtype {_GGUF_TYPES[self.dtype]} --outfile {converted}"
        modelfile = quote(f"{out}.Modelfile")
        write_modelfile = f"printf 'FROM %s\\n' {converted} > {modelfile}"
        commands = {
            "transformers": f'pipeline("text-generation", {out!r})',
            "vLLM": f"vllm serve {quote(out)} --dtype {self.dtype}",
            "SGLang": f"python -m sglang.launch_server --model-path {quote(out)} --dtype {self.dtype}",
            "llama.cpp": f"{convert} && llama-server --model {converted}",
            "Ollama": f"{convert} && {write_modelfile} && ollama create steered -f {modelfile}",
        }
        return {engine: commands[engine] for engine in self.engines}
