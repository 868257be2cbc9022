"""Changes as one file for llama.cpp's --lora."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch

from steerlet.errors import UserError
from steerlet.lm.low_rank import Changes, Factors, of_one_rank
from steerlet.shipping.engines import family_of

#: It marks a file that a merge wrote, and may replace.
_RECORD = "steerlet.merge"
_ARCHITECTURES = {"mistral": "llama", "mixtral": "llama", "cohere": "command-r", "gpt_oss": "gpt-oss"}
_INSTEAD = "Use --format model, and llama.cpp's own converter."


def _gguf() -> Any:
    try:
        import gguf
    except ImportError:
        raise UserError("--format gguf needs the gguf package. Install it with: pip install gguf") from None
    return gguf


def is_earlier_merge(path: Path) -> bool:
    reader = _gguf().GGUFReader
    with suppress(OSError, ValueError, IndexError):
        return _RECORD in reader(path).fields
    return False


@dataclass(frozen=True)
class GgufAdapter:
    """For one LM: what llama.cpp calls its architecture and its tensors."""

    architecture: str
    names: Any

    @classmethod
    def of(cls, model: Any) -> Self:
        gguf, family = _gguf(), family_of(model)
        known = {name: architecture for architecture, name in gguf.MODEL_ARCH_NAMES.items()}
        if (name := _ARCHITECTURES.get(family, family.replace("_", ""))) not in known:
            raise UserError(f"the gguf package knows no architecture for {family}. Upgrade it. Or: {_INSTEAD}")
        return cls(name, gguf.get_tensor_name_map(known[name], model.config.get_text_config().num_hidden_layers))

    def _tensor(self, module: str) -> str:
        bare = module.replace("language_model.", "")
        if not (name := self.names.get_name(bare) or self.names.get_name(bare.partition(".")[2])):
            raise UserError(f"llama.cpp's {self.architecture} has no tensor for {module}. {_INSTEAD}")
        return f"{name}.weight"

    def write(self, path: Path, changes: Changes, card: str = "-", record: str = "{}") -> None:
        writer, changes = _gguf().GGUFWriter(path, self.architecture), of_one_rank(changes)
        writer.add_type("adapter")
        writer.add_string("adapter.type", "lora")
        writer.add_float32("adapter.lora.alpha", next(iter(changes.values())).rank)
        writer.add_description(card)
        writer.add_string(_RECORD, record)
        for module, (down, up) in changes.items():
            writer.add_tensor(f"{self._tensor(module)}.lora_a", down.T.cpu().contiguous().numpy())
            writer.add_tensor(f"{self._tensor(module)}.lora_b", up.cpu().contiguous().numpy())
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()

    def read(self, path: Path, modules: list[str]) -> dict[str, Factors]:
        stored = {one.name: torch.tensor(one.data) for one in _gguf().GGUFReader(path).tensors}
        pairs = {x: [stored[f"{self._tensor(x)}.lora_{side}"] for side in "ab"] for x in modules}
        return {module: Factors(down.T, up) for module, (down, up) in pairs.items()}
