"""What `doctor` runs on tiny random models: our forward pass against `transformers`, and a training that resumes."""

import io
import json
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from steerlet.callbacks.checkpoint_files import load_checkpoint
from steerlet.callbacks.run_folder import RunFolder
from steerlet.callbacks.shards import read_shards
from steerlet.cli.doctor.machine import from_all_ranks
from steerlet.console import log
from steerlet.errors import SteerletError
from steerlet.exports.export import save_weights
from steerlet.keys import integer
from steerlet.lm.loading import load_lm
from steerlet.models.devices import usual_precision
from steerlet.storage import write_text
from steerlet.training.ranks import is_first_rank
from steerlet.training.run import run_training
from steerlet.training.settings import Settings, parse_settings

_WORDS = [f"w{number}" for number in range(64)]
_SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": 64}
_GATED = {"intermediate_size": 48, "num_key_value_heads": 2, "head_dim": 8}
_FAMILIES = {"gpt2": {}, "llama": _GATED, "qwen3": _GATED}
# The most that a log-probability may differ by.
_TOLERANCE = {"fp32": 2e-3, "bf16": 0.15}
_HARDWARE = ("accelerator", "strategy", "devices", "num_nodes", "precision", "deterministic", "plugins")


def _tiny_lm(folder: Path, family: str) -> str:
    words = Tokenizer(models.WordLevel({word: i for i, word in enumerate(_WORDS)}, unk_token=_WORDS[0]))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    roles = {"bos_token": _WORDS[0], "eos_token": _WORDS[0]}
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, **roles).save_pretrained(folder)
    ids = {"vocab_size": len(_WORDS), "bos_token_id": 0, "eos_token_id": 0}
    config = transformers.AutoConfig.for_model(family, **_SIZES, **_FAMILIES[family], **ids, initializer_range=0.1)
    torch.manual_seed(0)
    # Not by save_pretrained, which writes on the first rank alone.
    config.to_json_file(folder / "config.json")
    save_weights(folder / "model.safetensors", transformers.AutoModelForCausalLM.from_config(config).state_dict())
    return str(folder)


def _largest_gap(name: str, device: torch.device, precision: Any) -> float:
    lm, gaps = load_lm(name, device=device, precision=precision), []
    texts = torch.arange(1, 25, device=device).view(2, 12)
    with lm.running():
        stock = lm.model(input_ids=texts).logits.float().log_softmax(-1).repeat_interleave(2, 0)
        branches = lm.prefill(texts[:, :6].tolist()).branch(2, 6)
        for place in range(6, 12):
            gaps.append((branches.logits().log_softmax(-1) - stock[:, place - 1]).abs().max())
            branches.step(texts[:, place].repeat_interleave(2))
    return float(torch.stack(gaps).max())


def back_ends(folder: Path, device: torch.device) -> str:
    names, told = [_tiny_lm(folder / family, family) for family in _FAMILIES], []
    for precision in dict.fromkeys(("fp32", usual_precision(device))):
        gap = float(torch.tensor([_largest_gap(name, device, precision) for name in names]).max())
        if not gap <= _TOLERANCE[precision]:
            raise SteerletError(
                f"in {precision}, cached log-probabilities are {gap:.2g} from those of transformers. "
                "Do not train on this device. Try another build of torch, and report it with this output."
            )
        told.append(f"{gap:.0e} in {precision}")
    return f"On {device}, cached log-probabilities are those of transformers, within {' and '.join(told)}."


@contextmanager
def _apart(cache: Path) -> Iterator[None]:
    """With nothing said, and nothing left in the user's cache."""
    level, before = log.level, os.environ.get("STEERLET_CACHE", "")
    log.setLevel(logging.ERROR)
    os.environ["STEERLET_CACHE"] = str(cache)
    try:
        with redirect_stdout(io.StringIO()):
            yield
    finally:
        log.setLevel(level)
        os.environ["STEERLET_CACHE"] = before


def training(settings: Settings, folder: Path) -> str:
    """An energy, since it also samples. Every rank must see `folder`."""
    if is_first_rank():
        _tiny_lm(folder / "tiny", "gpt2")
        texts = (" ".join(_WORDS[1 + integer(row, place) % 8] for place in range(24)) for row in range(200))
        write_text(folder / "corpus.jsonl", "".join(json.dumps({"text": text}) + "\n" for text in texts))
    given = {f"trainer.{name}": settings.values[f"trainer.{name}"] for name in _HARDWARE}
    given.update({"model.lm": str(folder / "tiny"), "model.network": "causal", "model.schedule": "constant"})
    given.update({"model.lr": 0.01, "model.warmup_steps": 0, "wandb.mode": "disabled", "samples.prompts": 1})
    given.update({"data.source": str(folder / "corpus.jsonl"), "data.prefix_tokens": 6, "data.continuation_tokens": 6})
    flags = [f"--{name}={value if isinstance(value, str) else json.dumps(value)}" for name, value in given.items()]
    with _apart(folder / "cache"):
        for run, steps in (("unbroken", 4), ("resumed", 2), ("resumed", 4)):
            from_all_ranks(None)  # The first rank has written its files.
            args = ["--config=smoke", *flags, f"--run_dir={folder / run}", f"--trainer.max_steps={steps}"]
            run_training(parse_settings(args, "doctor", None))
    paths = (RunFolder(folder / run).last for run in ("unbroken", "resumed"))
    one, other = (read_shards(load_checkpoint(path), path)["state_dict"] for path in paths)
    gap = float(torch.stack([(one[name] - other[name]).abs().mean() for name in one]).max())
    if not gap < 1e-3:
        raise SteerletError(
            f"a resumed run's weights are {gap:.2g} from an unbroken one's. Report it with this output."
        )
    how = "the same weights" if gap == 0 else f"weights within {gap:.0e}; --trainer.deterministic true makes them equal"
    return f"A tiny energy trained, saved and resumed, to {how}."
