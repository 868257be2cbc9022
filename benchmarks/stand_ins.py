"""Models with the shapes of the real ones and random weights, for machines that can download nothing."""

from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from steerlet.data.words import read_words

NAMES = {"distilgpt2": "distilbert/distilgpt2", "gpt2": "openai-community/gpt2", "smol": "HuggingFaceTB/SmolLM2-135M"}
_SMOL = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30, "vocab_size": 49152}
_SMOL_HEADS = {"num_attention_heads": 9, "num_key_value_heads": 3}


def _sizes(layers: int, hidden: int, inner: int, heads: int, vocabulary: int) -> dict[str, int]:
    names = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "vocab_size")
    return dict(zip(names, (layers, hidden, inner, heads, vocabulary), strict=True))


_CONFIGS = {
    "distilgpt2": ("gpt2", {"n_layer": 6}),
    "gpt2": ("gpt2", {}),
    "smol": ("llama", {**_SMOL, **_SMOL_HEADS, "tie_word_embeddings": True}),
    "llama_1b": (
        "llama",
        {**_sizes(16, 2048, 8192, 32, 128256), "num_key_value_heads": 8, "tie_word_embeddings": True},
    ),
    "qwen3_8b": ("qwen3", {**_sizes(36, 4096, 12288, 32, 151936), "num_key_value_heads": 8}),
    "gemma2": ("gemma2", {**_SMOL, **_SMOL_HEADS, "head_dim": 64, "query_pre_attn_scalar": 64}),  # At SmolLM2's size
    "roberta_large": ("roberta", {**_sizes(24, 1024, 4096, 16, 50265), "max_position_embeddings": 514}),
}


def config_of(name: str, **changes: int) -> transformers.PreTrainedConfig:
    kind, sizes = _CONFIGS[name]
    return transformers.AutoConfig.for_model(kind, **{**sizes, **changes}, bos_token_id=0, eos_token_id=0)


def build(name: str, root: Path, dtype: torch.dtype = torch.float32, device: str = "cpu", **changes: int) -> str:
    """A folder that loads as `name` would. Its tokens are whole words."""
    config = config_of(name, **changes)
    words = ["<end>", "<unknown>", "the", *read_words("weather").words]
    words += [f"w{number}" for number in range(config.vocab_size - len(words))]
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, unk_token=words[1]))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    roles = {"bos_token": words[0], "eos_token": words[0], "unk_token": words[1]}
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **roles).save_pretrained(root / name)
    auto_class = transformers.AutoModel if config.model_type == "roberta" else transformers.AutoModelForCausalLM
    with torch.device(device):
        auto_class.from_config(config, dtype=dtype).save_pretrained(root / name)
    return str(root / name)
