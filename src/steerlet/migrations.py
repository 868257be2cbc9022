"""From what earlier releases stored to what this one reads. No other module knows an earlier format.

A migrated run opens whole and goes on. It need not reach the weights that the release which began it would have.
"""

import hashlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Protocol

from steerlet.data.labels import label_key, named
from steerlet.data.shards import FileShard, Shard
from steerlet.data.workbooks import Sheet
from steerlet.errors import UserError
from steerlet.keys import digest

if TYPE_CHECKING:
    from torch import Tensor, nn

# Format 1 read this many stretches of a large file, each of this many bytes.
_PROBES = 8
_PROBE_BYTES = 2**14
# What ends the names under which peft held a LoRA's factors, and the rows of new tokens
_PEFT_DOWN = ".lora_A.default.weight"
_PEFT_UP = ".lora_B.default.weight"
_PEFT_ROWS = ".token_adapter.trainable_tokens_delta.default"


def migrate_config(config: dict[str, Any]) -> None:
    """Bring a run's config.yaml up to date, in place."""
    config.get("data", {}).pop("version", None)
    if config.get("recipe") == "value":
        config.get("model", {}).pop("caution", None)


def migrate_manifest(manifest: dict[str, Any]) -> None:
    """Bring an export's steerlet.json up to date, in place."""
    reading = manifest.get("training", {}).get("reading", {})
    reading.get("settings", {}).pop("version", None)
    if manifest.get("kind") == "distil":
        manifest["kind"] = "adapter"
        manifest["adapter"] = manifest.pop("distil")


def _migrate_format_1_settings(settings: dict[str, Any]) -> None:
    """Drop what is no setting today, and the defaults of that time, which were no choice of the user's."""
    settings.pop("data.version", None)
    if settings.get("negatives.compile") is False:
        del settings["negatives.compile"]
    if settings.get("recipe") in ("language_model", "residual_lm") and settings.get("data.max_tokens") == 128:
        del settings["data.max_tokens"]


def migrate_checkpoint(checkpoint: dict[str, Any]) -> None:
    """Bring a checkpoint of a run, or of a plain Trainer, up to date, in place. One of today's stays as it is."""
    header = checkpoint.get("steerlet", {})
    if header.get("format_version") == 1:
        _migrate_format_1_settings(header.get("settings", {}))

    weights = checkpoint["state_dict"]
    if "network.ups.0" in weights:  # A student had no anchor, and was used as it was trained.
        import torch  # Not at the top: a config is migrated before torch is loaded.

        for name in ("strength", "anchor_penalty", "kl_penalty"):
            weights.setdefault(name, torch.tensor(1.0))

    for optimizer in checkpoint.get("optimizer_states", []):
        for group in optimizer["param_groups"]:
            if "haste" in group:
                group["lr_multiplier"] = group.pop("haste")

    for state in checkpoint.values():
        # A position in the first order of data keeps its epoch and offset. A stream then begins that epoch again.
        if isinstance(state, dict) and "group" in (state.get("place") or {}):
            state["place"] = {"epoch": state["place"]["epoch"]}


def _stored_labels(checkpoint: dict[str, Any], labels: list[str], numbered: list[str]) -> list[str]:
    """The labels of a stored head's rows. The earliest checkpoints name none, and sorted their numbers as text."""
    if checkpoint.get("task"):
        return checkpoint["task"]["labels"]
    numbers = sorted(str(numbered.index(label)) for label in labels if label in numbered)
    if numbers:
        return numbers
    return labels


def migrate_labels(checkpoint: dict[str, Any], task: dict[str, Any]) -> None:
    """Give a head that knew its classes by their numbers the names in `task`, and their order."""
    labels = task["labels"]
    numbered = task.get("numbered") or []  # The name of each class, by its number
    stored = _stored_labels(checkpoint, labels, numbered)
    stored_keys = [label_key(named(label, numbered)) for label in stored]
    keys = [label_key(label) for label in labels]
    if stored == labels or sorted(stored_keys) != sorted(keys):
        return

    checkpoint["task"] = task
    order = [stored_keys.index(key) for key in keys]
    tables = [checkpoint["state_dict"]]
    for optimizer in checkpoint.get("optimizer_states", []):
        tables.extend(optimizer["state"].values())  # Adam's moments for each parameter
    for tensors in tables:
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


def _transposed(tensor: "Tensor") -> "Tensor":
    """The transpose. FSDP cuts a tensor by its rows, so a sharded one is first put together. Loading cuts it anew."""
    if hasattr(tensor, "full_tensor"):
        tensor = tensor.full_tensor()
    return tensor.T.contiguous()


def _rename_peft_weights(model: Any, prefix: str, weights: dict[str, Any], stored_names: list[str]) -> list[str]:
    """Give those weights today's names and layout. `prefix` starts the names of `model`'s weights.

    It returns the new names in the stored optimiser's order, where a LoRA's parameters come first.
    """
    names_by_peft = _names_by_peft(model)
    new_names = []
    for stored_name in stored_names:
        name = stored_name.removeprefix(prefix).removeprefix("base_model.model.")
        if name not in names_by_peft:
            raise UserError(f"this run's adapter has {name}, which fits no weight of its model.")
        new_name = prefix + names_by_peft[name]
        tensor = weights.pop(stored_name)
        weights[new_name] = _transposed(tensor) if name.endswith(_PEFT_DOWN) else tensor
        if new_name not in new_names:  # Tied rows were stored twice.
            new_names.append(new_name)
    return new_names


def _reorder_moments(states: dict[int, Any], stored_order: list[str], order: list[str]) -> None:
    """Move Adam's state for each parameter from its stored number to today's, and transpose that of `down` factors."""
    by_name = {name: states.pop(index) for index, name in enumerate(stored_order) if index in states}
    for name, state in by_name.items():
        if ".downs." in name:
            state["exp_avg"] = _transposed(state["exp_avg"])
            state["exp_avg_sq"] = _transposed(state["exp_avg_sq"])
        states[order.index(name)] = state


def migrate_lora(
    network: "nn.Module", weights: dict[str, Any], optimizer_states: Sequence[dict[str, Any]] = ()
) -> None:
    """Fit a stored LoRA and `network` to each other. One that peft trained takes today's names, order and layout.

    Shards are found by the names that they were stored under, so they must have been read, or never be.
    """
    from steerlet.networks.lora import adapt_stored_experts, adapt_stored_tower, has_lora  # It loads torch.

    adapted = [(name, module) for name, module in network.named_modules() if has_lora(module)]
    if not adapted:
        return
    stored_downs = [name for name in weights if "lora.downs." in name or name.endswith(_PEFT_DOWN)]
    for _, model in adapted:
        adapt_stored_tower(model, len(stored_downs))

    peft_names = [name for name in weights if name.endswith((_PEFT_DOWN, _PEFT_UP, _PEFT_ROWS))]
    if not peft_names:
        return
    ((path, model),) = adapted
    prefix = f"{path}." if path else ""
    new_names = _rename_peft_weights(model, prefix, weights, peft_names)
    adapt_stored_experts(network, new_names)
    trained = [name for name, parameter in network.named_parameters() if parameter.requires_grad]
    for optimizer in optimizer_states:
        _reorder_moments(optimizer["state"], new_names, trained)


def _format_1_fingerprint(shard: Shard) -> str:
    """A shard's fingerprint in format 1, which knew a file of a large corpus by its size and a few stretches of it."""
    if isinstance(shard, Sheet):
        return digest([_format_1_fingerprint(shard.file), shard.title])
    if not isinstance(shard, FileShard):
        return shard.fingerprint(False)
    size = shard.path.stat().st_size
    if size <= _PROBES * _PROBE_BYTES:
        return shard.fingerprint(False)

    hashed = hashlib.sha256(str(size).encode())
    with shard.path.open("rb") as file:
        for probe in range(_PROBES):
            file.seek((size - _PROBE_BYTES) * probe // (_PROBES - 1))
            hashed.update(file.read(_PROBE_BYTES))
    return hashed.hexdigest()[:16]


class _Data(Protocol):
    """A DataModule. One that reads a corpus has a `corpus` too."""

    @property
    def fingerprint(self) -> str: ...


def migrate_data_fingerprint(header: dict[str, Any], data: _Data) -> None:
    """Give a checkpoint's header today's fingerprint of the corpus, if that is the corpus which it names."""
    if header["format_version"] != 1:
        return
    corpus = getattr(data, "corpus", None)
    if not corpus or not corpus.is_large:
        return
    by_split = {}
    for split, shards in corpus.splits.items():
        by_split[split] = [_format_1_fingerprint(shard) for shard in shards]
    former_digests = [digest(by_split)]
    if corpus.is_on_hub:  # Format 1 passed over a split named valid or val.
        by_split.pop("validation", None)
        former_digests.append(digest(by_split))
    if header["fingerprints"]["data"] in former_digests:
        header["fingerprints"]["data"] = data.fingerprint


class _WeightedGuide(Protocol):
    """One of a teacher's guides."""

    @property
    def guide(self) -> object: ...

    @property
    def fingerprint(self) -> Any: ...


def _fingerprint_by_peft(weighted: _WeightedGuide) -> Any:
    """A guide's fingerprint as it was when peft held the `down` factors of its network, transposed."""
    from steerlet.models.pretrained import weights_fingerprint  # Not at the top, as it loads torch

    network: Any = getattr(weighted.guide, "network", None)
    if not hasattr(network, "named_parameters"):
        return weighted.fingerprint
    parameters = dict(network.named_parameters())
    downs = [name for name in parameters if "lora.downs." in name or "lora.experts.downs." in name]
    if not downs:
        return weighted.fingerprint

    for name in downs:
        parameters[name] = parameters[name].T
    weights = weights_fingerprint(parameters.values())
    if isinstance(weighted.fingerprint, dict):  # A residual LM's names its tokenizer too.
        return {**weighted.fingerprint, "weights": weights}
    return weights


def migrate_teacher_fingerprint(header: dict[str, Any], module: "nn.Module") -> None:
    """Give a student's header today's fingerprint of its teacher, if that is the teacher which it names.

    The teacher's LM was then known by its weights and its tokenizer alone.
    """
    if "teacher" not in header["fingerprints"]:
        return
    teacher: Any = module.teacher
    today = teacher.fingerprints()
    former = dict(today)
    former["lm"] = {part: today["lm"][part] for part in ("weights", "tokenizer")}
    former["guides"] = {guide.name: _fingerprint_by_peft(guide) for guide in teacher.guides}
    if header["fingerprints"]["teacher"] == digest(former):
        header["fingerprints"]["teacher"] = digest(today)
