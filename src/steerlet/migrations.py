"""From what earlier releases stored to what this one reads. No other module knows an earlier format.

A migrated run opens whole and goes on. It need not reach the weights that the release which began it would have.
"""

import hashlib
from collections.abc import Sequence
from typing import Any

from steerlet.data.labels import label_key, named
from steerlet.data.shards import FileShard
from steerlet.errors import UserError
from steerlet.keys import digest

_PROBES, _PROBE_BYTES = 8, 2**14
# What ends the names under which peft held a LoRA's factors, and the rows of new tokens
_PEFT_DOWN = ".lora_A.default.weight"
_PEFT_UP = ".lora_B.default.weight"
_PEFT_ROWS = ".token_adapter.trainable_tokens_delta.default"


def migrate_config(config: dict[str, Any]) -> None:
    """A run's config.yaml."""
    config.get("data", {}).pop("version", None)
    if config.get("recipe") == "value":
        config.get("model", {}).pop("caution", None)


def migrate_manifest(manifest: dict[str, Any]) -> None:
    """An export's steerlet.json."""
    manifest.get("training", {}).get("reading", {}).get("settings", {}).pop("version", None)
    if manifest.get("kind") == "distil":
        manifest["kind"] = "adapter"
        manifest["adapter"] = manifest.pop("distil")


def migrate_checkpoint(checkpoint: dict[str, Any]) -> None:
    """A checkpoint of a run, or of a plain Trainer. One of today's format stays as it is."""
    if (header := checkpoint.get("steerlet", {})).get("format_version") == 1:
        settings = header.get("settings", {})
        settings.pop("data.version", None)
        if settings.get("negatives.compile") is False:  # That was its default, so it is no choice of the user's.
            del settings["negatives.compile"]
        if settings.get("recipe") in ("language_model", "residual_lm") and settings.get("data.max_tokens") == 128:
            del settings["data.max_tokens"]  # The same
    weights = checkpoint["state_dict"]
    if "network.ups.0" in weights:  # A student had no anchor, and was used as it was trained.
        import torch  # Not at the top: a config is migrated before torch is loaded.

        for name in ("strength", "anchor_penalty", "kl_penalty"):
            weights.setdefault(name, torch.tensor(1.0))
    for group in (one for state in checkpoint.get("optimizer_states", []) for one in state["param_groups"]):
        if "haste" in group:
            group["lr_multiplier"] = group.pop("haste")
    for state in checkpoint.values():
        # A position in the first order of data keeps its epoch and offset. A stream then begins that epoch again.
        if isinstance(state, dict) and "group" in (state.get("place") or {}):
            state["place"] = {"epoch": state["place"]["epoch"]}


def migrate_labels(checkpoint: dict[str, Any], task: dict[str, Any]) -> None:
    """A head that knew its classes by their numbers takes the names in `task`, and their order."""
    numbered, labels = task.get("numbered") or [], task["labels"]
    numbers = sorted(str(numbered.index(label)) for label in labels if label in numbered)
    stored = checkpoint["task"]["labels"] if checkpoint.get("task") else numbers or labels
    then, now = [label_key(named(label, numbered)) for label in stored], list(map(label_key, labels))
    if stored == labels or sorted(then) != sorted(now):
        return
    order, checkpoint["task"] = [then.index(label) for label in now], task
    moments = [one for state in checkpoint.get("optimizer_states", []) for one in state["state"].values()]
    for tensors in (checkpoint["state_dict"], *moments):
        for name in tensors.keys() & {"head.weight", "head.bias", "exp_avg", "exp_avg_sq"}:
            tensors[name] = tensors[name][order]


def _names_by_peft(model: Any) -> dict[str, str]:
    """Today's name in `model` for each parameter that peft trained there."""
    from steerlet.networks.expert_lora import fused_weights, peft_module_name  # Not at the top, as it loads torch

    names = {}
    for index, name in enumerate(model.lora.names):
        names[name + _PEFT_DOWN] = f"lora.downs.{index}"
        names[name + _PEFT_UP] = f"lora.ups.{index}"
    # In some families of mixtures of experts, such as Mixtral, peft took these for linear maps too.
    for index, name in enumerate(fused_weights(model)):
        names[peft_module_name(name) + _PEFT_DOWN] = f"lora.experts.downs.{index}"
        names[peft_module_name(name) + _PEFT_UP] = f"lora.experts.ups.{index}"
    if hasattr(model, "new_rows"):
        for name, module in model.named_modules():
            if module is model.get_input_embeddings():
                names[name + _PEFT_ROWS] = "new_rows.rows.0"
            elif module is model.get_output_embeddings():
                names[name + _PEFT_ROWS] = f"new_rows.rows.{len(model.new_rows.rows) - 1}"
    return names


def _transposed(tensor: Any) -> Any:
    """FSDP cuts a tensor by its rows, so a sharded one is first put together. Loading cuts it anew."""
    if hasattr(tensor, "full_tensor"):
        tensor = tensor.full_tensor()
    return tensor.T.contiguous()


def migrate_lora(network: Any, weights: dict[str, Any], optimizer_states: Sequence[dict[str, Any]] = ()) -> None:
    """A LoRA that peft trained in `network` takes today's names, order and layout, and so do Adam's moments.

    Shards are found by the names that they were stored under, so they must have been read, or never be.
    """
    from steerlet.networks.lora import adapt_stored_experts, adapt_stored_tower, has_lora  # It loads torch.

    stored_names = [name for name in weights if name.endswith((_PEFT_DOWN, _PEFT_UP, _PEFT_ROWS))]
    adapted = [(name, module) for name, module in network.named_modules() if has_lora(module)]
    stored_maps = len([name for name in weights if "lora.downs." in name or name.endswith(_PEFT_DOWN)])
    for _, model in adapted:
        adapt_stored_tower(model, stored_maps)
    if not (stored_names and adapted):
        return
    ((path, model),) = adapted
    prefix = f"{path}." if path else ""
    names_by_peft = _names_by_peft(model)

    new_names = []  # In the stored optimiser's order, where a LoRA's parameters come first
    for stored_name in stored_names:
        name = stored_name.removeprefix(prefix).removeprefix("base_model.model.")
        if name not in names_by_peft:
            raise UserError(f"this run's adapter has {name}, which fits no weight of its model.")
        new_name = prefix + names_by_peft[name]
        tensor = weights.pop(stored_name)
        weights[new_name] = _transposed(tensor) if name.endswith(_PEFT_DOWN) else tensor
        if new_name not in new_names:  # Tied rows were stored twice.
            new_names.append(new_name)

    adapt_stored_experts(network, new_names)
    trained = [name for name, parameter in network.named_parameters() if parameter.requires_grad]
    for optimizer in optimizer_states:
        states = optimizer["state"]
        by_name = {name: states.pop(index) for index, name in enumerate(new_names) if index in states}
        for name, state in by_name.items():
            if ".downs." in name:
                state["exp_avg"] = _transposed(state["exp_avg"])
                state["exp_avg_sq"] = _transposed(state["exp_avg_sq"])
            states[trained.index(name)] = state


def _probed(shard: Any) -> str:
    """Format 1 knew a file of a large corpus by its size and a few stretches of it."""
    if sheet := getattr(shard, "title", None):
        return digest([_probed(shard.file), sheet])
    if not isinstance(shard, FileShard) or (size := shard.path.stat().st_size) <= _PROBES * _PROBE_BYTES:
        return shard.fingerprint(False)
    probes = hashlib.sha256(str(size).encode())
    with shard.path.open("rb") as file:
        for probe in range(_PROBES):
            file.seek((size - _PROBE_BYTES) * probe // (_PROBES - 1))
            probes.update(file.read(_PROBE_BYTES))
    return probes.hexdigest()[:16]


def migrate_data_fingerprint(header: dict[str, Any], data: Any) -> None:
    """A checkpoint's header takes today's fingerprint of the corpus, if that is the corpus which it names."""
    if header["format_version"] == 1 and (corpus := getattr(data, "corpus", None)) and corpus.is_large:
        probed = {split: list(map(_probed, shards)) for split, shards in corpus.splits.items()}
        unread = ["validation"] if corpus.is_on_hub else []  # Format 1 passed over a split named valid or val.
        formers = (probed, {split: one for split, one in probed.items() if split not in unread})
        if header["fingerprints"]["data"] in map(digest, formers):
            header["fingerprints"]["data"] = data.fingerprint


def _fingerprint_by_peft(weighted: Any) -> Any:
    """A guide's fingerprint as it was when peft held the `down` factors of its network, transposed."""
    from steerlet.models.pretrained import weights_fingerprint  # Not at the top, as it loads torch

    network: Any = getattr(weighted.guide, "network", None)
    parameters = dict(network.named_parameters()) if hasattr(network, "named_parameters") else {}
    downs = {name for name in parameters if "lora.downs." in name or "lora.experts.downs." in name}
    if not downs:
        return weighted.fingerprint
    weights = weights_fingerprint(one.T if name in downs else one for name, one in parameters.items())
    if isinstance(weighted.fingerprint, dict):  # A residual LM's names its tokenizer too.
        return {**weighted.fingerprint, "weights": weights}
    return weights


def migrate_teacher_fingerprint(header: dict[str, Any], module: Any) -> None:
    """The same for a student's teacher, whose LM was known by its weights and its tokenizer alone."""
    if "teacher" in header["fingerprints"]:
        today = module.teacher.fingerprints()
        former = {
            **today,
            "lm": {part: today["lm"][part] for part in ("weights", "tokenizer")},
            "guides": {guide.name: _fingerprint_by_peft(guide) for guide in module.teacher.guides},
        }
        if header["fingerprints"]["teacher"] == digest(former):
            header["fingerprints"]["teacher"] = digest(today)
