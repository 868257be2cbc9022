"""Changes as a PEFT folder. It has one rank, and a scale of 1, which every engine reads alike."""

from pathlib import Path

from steerlet.generation.export import save_weights
from steerlet.lm.low_rank import Changes, of_one_rank
from steerlet.storage import write_json


def write_adapter(folder: Path, changes: Changes, base: str, is_transposed: bool) -> None:
    changes, weights = of_one_rank(changes), {}
    for name, (down, up) in changes.items():
        weights.update({f"base_model.model.{name}.lora_A.weight": down.T, f"base_model.model.{name}.lora_B.weight": up})
    save_weights(folder / "adapter_model.safetensors", weights)
    rank = next(iter(changes.values())).rank
    config = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "base_model_name_or_path": base, "bias": "none"}
    own = {"r": rank, "lora_alpha": rank, "target_modules": list(changes), "fan_in_fan_out": is_transposed}
    write_json(folder / "adapter_config.json", {**config, **own})
