"""The export of a trained causal LM. It is also a folder that `transformers` loads."""

import json
from pathlib import Path
from typing import Any

from steerlet.models import export
from steerlet.storage import write_json


def write_lm_export(folder: Path, model: Any, tokenizer: Any, manifest: dict[str, Any], card: str) -> None:
    # The config's own save_pretrained would drop the name of the weights.
    config = {**json.loads(model.config.to_json_string()), "transformers_weights": export.WEIGHTS}
    write_json(folder / "config.json", config)
    tied = dict(model.named_parameters(remove_duplicate=False)).keys() - dict(model.named_parameters())
    weights = {name: tensor for name, tensor in model.state_dict().items() if name not in tied}
    export.write_export(folder, manifest, weights, card, {".": [model.generation_config, tokenizer]})
