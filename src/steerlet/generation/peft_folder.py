"""Changes as a PEFT folder. It has one rank, and a scale of 1, which every engine reads alike."""

from pathlib import Path

from steerlet.generation.export import save_weights
from steerlet.lm.low_rank import Changes, of_one_rank
from steerlet.storage import write_json


def write_adapter(folder: Path, changes: Changes, base: str, is_transposed: bool) -> None:
    changes = of_one_rank(changes)
    weights = {}
    for name, change in changes.items():
        weights[f"base_model.model.{name}.lora_A.weight"] = change.down.T
        weights[f"base_model.model.{name}.lora_B.weight"] = change.up
    save_weights(folder / "adapter_model.safetensors", weights)

    rank = max(change.rank for change in changes.values())
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "bias": "none",
        "r": rank,
        "lora_alpha": rank,
        "target_modules": list(changes),
        "fan_in_fan_out": is_transposed,
    }
    write_json(folder / "adapter_config.json", config)
