"""Tiny models and a made-up corpus, built on the spot, so that no test needs a download."""

import json
import random
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from torch.nn.utils.rnn import pad_sequence

SUBJECTS = ["The council", "A witness", "The mayor", "Police", "The court", "Our reporter", "The union", "A farmer"]
VERBS = ["approved", "denied", "described", "delayed", "praised", "questioned", "repaired", "visited"]
OBJECTS = ["the bridge", "a new budget", "the old mill", "its own report", "the harbour", "two schools", "the café"]
TIMES = ["on Monday", "last night", "in March", "again", "at dawn", "this week"]
END = "<|end|>"
# With these, a step or two show a voice on a random LM by a wide margin.
QUICK_VOICE = {"model.lr": 0.05, "model.keep_kl": 1, "data.batch_size": 16, "data.validation_examples": 32}
_SPANS = [(0, 1), (0, 2), (0, 4), (1, 2), (1, 3), (2, 4), (4, 9)]
TURN = "<|turn|>"
CHAT = "{% for m in messages %}{{ m.role }}: {{ m.content | trim }}" + TURN + "{% endfor %}"
CHAT += "{% if add_generation_prompt %}assistant:{{ opening }}{% endif %}"
SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 48}


def documents(count, seed=0):
    rng = random.Random(seed)

    def sentence():
        return " ".join(rng.choice(words) for words in (SUBJECTS, VERBS, OBJECTS, TIMES)) + "."

    return [" ".join(sentence() for _ in range(rng.randint(3, 6))) for _ in range(count)]


def write_jsonl(path, texts):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path


def byte_tokenizer(special, size=400, **roles):
    """Special tokens come first, so two of these with different ones hold the same tokens under other ids."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=size + len(special), special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(documents(50), trainer)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **roles)


def piece_tokenizer(**roles):
    """As SentencePiece models are: a mark for each space, and <0xNN> for the bytes of rare characters."""
    words = {word.strip(".") for text in documents(50) for word in text.split()}
    pieces = sorted({part[start:end] for word in words for part in [f"▁{word}"] for start, end in _SPANS} - {""})
    scored = [(piece, -1.0) for piece in [END, "<unk>", *(f"<0x{byte:02X}>" for byte in range(256)), *pieces]]
    tokenizer = Tokenizer(models.Unigram(scored, unk_id=1, byte_fallback=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    tokenizer.decoder = decoders.Sequence(steps)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, unk_token="<unk>", **roles)


def word_tokenizer(words, **roles):
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, unk_token=words[0]))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **roles)


def adding_bos(tokenizer):
    """As Llama's tokenizer does. GPT-2's names a BOS, and adds none."""
    start = [(tokenizer.bos_token, tokenizer.bos_token_id)]
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single=f"{tokenizer.bos_token} $A", special_tokens=start
    )
    return tokenizer


def causal_model(kind, vocab_size, seed=0, scale=0.2, **changes):
    """Every parameter is random, so that a forgotten bias or norm shows."""
    torch.manual_seed(seed)
    sizes = {**SIZES, "max_position_embeddings": 96}
    if kind in ("llama", "mistral", "qwen2"):
        sizes["num_key_value_heads"] = 2
    ids = {"vocab_size": vocab_size, "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": None}
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(kind, **{**sizes, **ids, **changes})
    )
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(scale * torch.randn_like(parameter))
    return model.eval()


def save(folder, *parts):
    for part in parts:
        part.save_pretrained(folder)
    return str(folder)


def build_models(root: Path):
    own = byte_tokenizer([END], bos_token=END, eos_token=END)
    other = adding_bos(byte_tokenizer([END], size=300, bos_token=END, eos_token=END))
    marks = {"cls_token": "<s>", "pad_token": "<pad>", "sep_token": "</s>"}
    shared = byte_tokenizer(list(marks.values()), **marks)
    words = sorted({word for text in documents(50) for word in text.split()})
    foreign = word_tokenizer(["<unk>", *marks.values(), *words], unk_token="<unk>", **marks)
    letters = adding_bos(word_tokenizer([END, *"abc"], bos_token=END, eos_token=END))
    gpt2, llama = causal_model("gpt2", len(own)), causal_model("llama", len(other))
    roberta = transformers.RobertaModel(transformers.RobertaConfig(vocab_size=len(shared), **SIZES))
    bert = transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=len(foreign), pad_token_id=2, **SIZES))
    chat = byte_tokenizer([END, TURN], bos_token=END, eos_token=END, chat_template=CHAT)
    chat_lm = causal_model("llama", len(chat), max_position_embeddings=2048)
    return {
        "chat": save(root / "chat", chat_lm, chat),
        "gpt2": save(root / "gpt2", gpt2, own),
        "other_gpt2": save(root / "other_gpt2", causal_model("gpt2", len(own), seed=1), own),
        "llama": save(root / "llama", llama.bfloat16(), other),
        "letters": save(root / "letters", causal_model("gpt2", len(letters), seed=2, scale=0.1), letters),
        "roberta": save(root / "roberta", roberta, shared),
        "bert": save(root / "bert", bert, foreign),
    }


def taught_chat_model(folder, exchanges, steps):
    """A chat model that has learned the replies of `exchanges()`, which gives a batch of (request, reply).

    Each word is a token, so a guide can change a word without breaking its spelling. At a higher rate, what it learns
    would hang on the processor's rounding.
    """
    words = {word for _ in range(20) for exchange in exchanges() for word in " ".join(exchange).split()}
    words.discard("<unk>")
    roles = {"unk_token": "<unk>", "eos_token": END, "extra_special_tokens": [TURN], "chat_template": CHAT}
    tokenizer = word_tokenizer(["<unk>", END, TURN, "user:", "assistant:", *sorted(words)], **roles)
    model = causal_model("llama", len(tokenizer), scale=0.0, max_position_embeddings=256, eos_token_id=1).train()
    optimiser = torch.optim.Adam(model.parameters())
    for step in range(steps):
        optimiser.param_groups[0]["lr"] = 0.003 * min(1, 3 * (1 - step / steps))
        rows, labels = [], []
        for request, reply in exchanges():
            context, reply = tokenizer([f"user: {request}{TURN}assistant:", f"{reply}{TURN}"])["input_ids"]
            rows.append(torch.tensor(context + reply))
            labels.append(torch.tensor([-100] * len(context) + reply))
        model(pad_sequence(rows, True), labels=pad_sequence(labels, True, -100)).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()
        optimiser.zero_grad()
    return save(folder, model, tokenizer)


def flags(settings):
    return [f"--{name}={'null' if value is None else value}" for name, value in settings.items()]


def train_settings(made, source):
    """A run of a few seconds."""
    return {
        "model.lm": made["gpt2"],
        "model.encoder": made["roberta"],
        "model.dropout": 0.1,
        "model.lr": 2e-3,
        "model.warmup_steps": 2,
        "data.source": source,
        "data.prefix_tokens": 8,
        "data.continuation_tokens": 6,
        "data.batch_size": 4,
        "data.validation_examples": 6,
        "data.test_examples": 6,
        "samples.prompts": 1,
        "samples.candidates": 2,
        "trainer.max_steps": 6,
        "trainer.val_check_interval": 4,
        "trainer.accelerator": "cpu",
    }


SECTIONS = {"start": "The mayor", "middle": "Police", "end": "A farmer"}


def sectioned(count, seed=0):
    """Each section has a subject of its own, so a sentence tells where it stands."""
    rng = random.Random(seed)

    def text(subject):
        return " ".join(f"{subject} {rng.choice(VERBS)} {rng.choice(OBJECTS)}." for _ in range(rng.randint(1, 3)))

    return [[{"name": name, "text": text(subject)} for name, subject in SECTIONS.items()] for _ in range(count)]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def time_control_settings(made, source, recipe):
    given = {"config": recipe, "model.lm": made["gpt2"], "data.source": source, "trainer.accelerator": "cpu"}
    given.update({"trainer.log_every_n_steps": 1, "trainer.accumulate_grad_batches": 1, "model.warmup_steps": 2})
    if recipe == "bridge_encoder":
        return {**given, "model.latent_size": 4, "data.batch_size": 32, "trainer.max_steps": 80}
    return {**given, "model.lr": 0.01, "data.max_tokens": 90, "data.batch_size": 8, "trainer.max_steps": 6}


def classifier(folder, encoder, labels):
    """A random classifier on a tiny encoder."""
    torch.manual_seed(0)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(encoder, id2label=dict(enumerate(labels)))
    return save(folder, model, transformers.AutoTokenizer.from_pretrained(encoder))


def write_labelled(path, count=64):
    """Even a random LM can tell its two labels apart."""
    moods = {"positive": "Good! Good!", "negative": "Bad? Bad?"}
    rows = [{"text": f"{mood} {text}", "label": x} for text in documents(count // 2) for x, mood in moods.items()]
    return write_rows(path, rows)


def policy_settings(made, folder):
    """A policy that learns from given rows, since a random LM can write none."""
    (folder / "rules.yaml").write_text("rules:\n- {name: mayor, when: It is about the mayor., say: Ask again.}\n")
    rows = []
    for number, text in enumerate(documents(96)):
        prompt = f"{'The mayor' if number % 2 else 'Police'} {text.split()[2]}"
        split = "train" if number >= 16 else ("validation", "test")[number // 8]
        rows.append(
            {"prompt": prompt, "response": "Yes.", "rules": ["mayor"] * (number % 2), "passed": True, "split": split}
        )
    source = write_rows(folder / "rows.jsonl", rows)
    return {
        "model.lm": made["chat"],
        "model.policy": folder / "rules.yaml",
        "data.source": source,
        "data.test_examples": 0,
    }
