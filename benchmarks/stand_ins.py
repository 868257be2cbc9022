"""Models with the shapes of the real ones and random weights, for machines that can download nothing."""

from pathlib import Path

import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from steerlet.data.words import read_words

NAMES = {"distilgpt2": "distilbert/distilgpt2", "gpt2": "openai-community/gpt2", "smol": "HuggingFaceTB/SmolLM2-135M"}
_SMOL = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30, "vocab_size": 49152}
_SMOL_HEADS = {"num_attention_heads": 9, "num_key_value_heads": 3}
_CONFIGS = {
    "distilgpt2": ("gpt2", {"n_layer": 6}),
    "gpt2": ("gpt2", {}),
    "smol": ("llama", {**_SMOL, **_SMOL_HEADS, "tie_word_embeddings": True}),
}


def build(name: str, root: Path, **changes: int) -> str:
    """A folder that loads as `name` would. Its tokens are whole words."""
    kind, sizes = _CONFIGS[name]
    config = transformers.AutoConfig.for_model(kind, **{**sizes, **changes}, bos_token_id=0, eos_token_id=0)
    words = ["<end>", "<unknown>", "the", *read_words("weather").words]
    words += [f"w{number}" for number in range(config.vocab_size - len(words))]
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, unk_token=words[1]))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    roles = {"bos_token": words[0], "eos_token": words[0], "unk_token": words[1]}
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **roles).save_pretrained(root / name)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(root / name)
    return str(root / name)
