"""What `doctor` runs on tiny random models: our forward pass against `transformers`, and a training that resumes."""

import io
import json
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path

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
from steerlet.models.settings import Precision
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
# The most that a resumed run's weights may differ by, on average over a tensor. A GPU's kernels may round by chance.
_RESUME_TOLERANCE = 1e-3
_TEXT_TOKENS = 12
_CONTEXT_TOKENS = 6
_COPIES = 2
# The trial takes these settings of the Trainer from the user's run.
_HARDWARE = ("accelerator", "strategy", "devices", "num_nodes", "precision", "deterministic", "plugins")


def _tiny_lm(folder: Path, family: str) -> str:
    """Save a random LM of this family, with a tokenizer of whole words, and return its name."""
    words = Tokenizer(models.WordLevel({word: index for index, word in enumerate(_WORDS)}, unk_token=_WORDS[0]))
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


def _largest_gap(name: str, device: torch.device, precision: Precision) -> float:
    """The most by which a log-probability from our cache differs from that of one plain pass in `transformers`."""
    lm = load_lm(name, device=device, precision=precision)
    texts = torch.arange(1, 2 * _TEXT_TOKENS + 1, device=device).view(2, _TEXT_TOKENS)
    gaps = []
    with lm.running():
        expected = lm.model(input_ids=texts).logits.float().log_softmax(-1)  # [texts, tokens, vocabulary]
        expected = expected.repeat_interleave(_COPIES, 0)
        prefill = lm.prefill(texts[:, :_CONTEXT_TOKENS].tolist())
        branches = prefill.branch(_COPIES, _TEXT_TOKENS - _CONTEXT_TOKENS)
        for place in range(_CONTEXT_TOKENS, _TEXT_TOKENS):
            cached = branches.logits().log_softmax(-1)  # [texts * copies, vocabulary]
            gaps.append((cached - expected[:, place - 1]).abs().max())
            branches.step(texts[:, place].repeat_interleave(_COPIES))
    return float(torch.stack(gaps).max())


def back_ends(folder: Path, device: torch.device) -> str:
    """Check our cached forward pass on each family, in fp32 and in the device's usual precision."""
    names = [_tiny_lm(folder / family, family) for family in _FAMILIES]
    precisions: list[Precision] = ["fp32"]
    if usual_precision(device) != "fp32":
        precisions.append(usual_precision(device))
    figures = []
    for precision in precisions:
        gaps = [_largest_gap(name, device, precision) for name in names]
        gap = float(torch.tensor(gaps).max())  # Python's own max may pass over a NaN.
        if not gap <= _TOLERANCE[precision]:
            raise SteerletError(
                f"in {precision}, cached log-probabilities are {gap:.2g} from those of transformers. "
                "Do not train on this device. Try another build of torch, and report it with this output."
            )
        figures.append(f"{gap:.0e} in {precision}")
    return f"On {device}, cached log-probabilities are those of transformers, within {' and '.join(figures)}."


@contextmanager
def _quiet_and_apart(cache: Path) -> Iterator[None]:
    """A context in which a run says nothing, and leaves nothing in the user's cache."""
    level_before = log.level
    cache_before = os.environ.get("STEERLET_CACHE", "")
    log.setLevel(logging.ERROR)
    os.environ["STEERLET_CACHE"] = str(cache)
    try:
        with redirect_stdout(io.StringIO()):
            yield
    finally:
        log.setLevel(level_before)
        os.environ["STEERLET_CACHE"] = cache_before


def _write_corpus(path: Path) -> None:
    """Random texts of only 8 of the LM's words, so that an energy has something to learn."""
    lines = []
    for row in range(200):
        words = [_WORDS[1 + integer(row, place) % 8] for place in range(24)]
        lines.append(json.dumps({"text": " ".join(words)}) + "\n")
    write_text(path, "".join(lines))


def _trial_flags(settings: Settings, lm: Path, corpus: Path) -> list[str]:
    """The flags of a tiny energy, on the hardware of the user's run."""
    values = {
        "model.lm": str(lm),
        "model.network": "causal",
        "model.schedule": "constant",  # So a run that is extended has the rates of one that is not.
        "model.lr": 0.01,
        "model.warmup_steps": 0,
        "data.source": str(corpus),
        "data.prefix_tokens": 6,
        "data.continuation_tokens": 6,
        "samples.prompts": 1,
        "wandb.mode": "disabled",
    }
    for name in _HARDWARE:
        values[f"trainer.{name}"] = settings.values[f"trainer.{name}"]
    flags = ["--config=smoke"]
    for name, value in values.items():
        text = value if isinstance(value, str) else json.dumps(value)
        flags.append(f"--{name}={text}")
    return flags


def _last_weights(run_dir: Path) -> dict[str, torch.Tensor]:
    path = RunFolder(run_dir).last
    return read_shards(load_checkpoint(path), path)["state_dict"]


def training(settings: Settings, folder: Path) -> str:
    """Check that a resumed run ends as an unbroken one does. Every rank must see `folder`.

    It trains an energy, since that also samples.
    """
    lm = folder / "tiny"
    corpus = folder / "corpus.jsonl"
    if is_first_rank():
        _tiny_lm(lm, "gpt2")
        _write_corpus(corpus)
    flags = _trial_flags(settings, lm, corpus)
    with _quiet_and_apart(folder / "cache"):
        for run, steps in (("unbroken", 4), ("resumed", 2), ("resumed", 4)):
            from_all_ranks(None)  # All wait here until the first rank has written its files.
            args = [*flags, f"--run_dir={folder / run}", f"--trainer.max_steps={steps}"]
            run_training(parse_settings(args, "doctor", None))
    unbroken = _last_weights(folder / "unbroken")
    resumed = _last_weights(folder / "resumed")
    gaps = [(unbroken[name] - resumed[name]).abs().mean() for name in unbroken]
    gap = float(torch.stack(gaps).max())
    if not gap < _RESUME_TOLERANCE:  # A NaN fails too.
        raise SteerletError(
            f"a resumed run's weights are {gap:.2g} from an unbroken one's. Report it with this output."
        )
    outcome = "the same weights"
    if gap > 0:
        outcome = f"weights within {gap:.0e}; --trainer.deterministic true makes them equal"
    return f"A tiny energy trained, saved and resumed, to {outcome}."
