"""Each format of `steerlet merge` in the engines themselves: the share of a guide's effect that each keeps.

The share is 1 − KL(guided ‖ engine) / KL(guided ‖ plain), where `guided` is what `steerlet generate` draws from.
With no guide, it takes random ones on tiny random models of six families, tied and untied.
"""

import argparse
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import peft
import torch
import transformers
from chat import requests
from gguf_models import ALWAYS_TIED, ARCHITECTURES, write_gguf
from llama_server import serving
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoModelForCausalLM

import steerlet
from steerlet.api import generator
from steerlet.data.everyday import everyday_prompts
from steerlet.evaluation.intervals import share
from steerlet.evaluation.judges import label_hits
from steerlet.generation.output_shift import LowRank
from steerlet.generation.replay import replayed
from steerlet.guides.value.guide import Value, ValueSpec
from steerlet.guides.vector.guide import Directions, Vector, VectorSpec
from steerlet.guides.voice.guide import Voice, VoiceSpec
from steerlet.lm.frozen import FrozenLM

FORMATS = ("model", "adapter", "gguf")
_LIKELIEST = 200  # The other tokens count as one.
_SIZES = {"hidden_size": 64, "intermediate_size": 256, "num_attention_heads": 4}
_SIZES.update(num_key_value_heads=2, head_dim=16, query_pre_attn_scalar=16, max_position_embeddings=256)


def tiny_lm(folder: Path, family: str, is_tied: bool) -> FrozenLM:
    pieces = Tokenizer(models.BPE())
    pieces.pre_tokenizer, pieces.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    given = {"special_tokens": ["<|endoftext|>"], "initial_alphabet": pre_tokenizers.ByteLevel.alphabet()}
    pieces.train_from_iterator(
        everyday_prompts(False, "train"), trainers.BpeTrainer(vocab_size=384, show_progress=False, **given)
    )
    roles = dict.fromkeys(("bos_token", "eos_token"), "<|endoftext|>")
    transformers.PreTrainedTokenizerFast(tokenizer_object=pieces, **roles).save_pretrained(folder)
    own = {"tie_word_embeddings": is_tied, "initializer_range": 0.1, "vocab_size": pieces.get_vocab_size()}
    own.update(
        bos_token_id=0, eos_token_id=0, pad_token_id=None, **({"logit_scale": 0.5} if family == "cohere" else {})
    )
    own["num_hidden_layers"] = 6 if family == "gemma3_text" else 3  # llama.cpp needs one of its global layers.
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **_SIZES, **own)).save_pretrained(folder)
    return steerlet.load_lm(folder, device="cpu")


def random_guides(lm: FrozenLM) -> dict[str, Any]:
    """The voice's bias is half of a direction of the output layer, and half of none, as a trained one's is."""
    draw, (size, width) = torch.Generator().manual_seed(0), lm.output_layer.table.shape
    named, vectors = (lm.name, lm.fingerprint, width), 0.5 * torch.randn(2, 1, 2, width, generator=draw)
    down, up = 0.15 * torch.randn(2, width, 4, generator=draw)
    bias = lm.output_layer.table @ vectors[0, 0, 1] + 0.15 * torch.randn(size, generator=draw)
    return {
        "vector": Vector(Directions(*vectors, torch.zeros(1, width + 1)), VectorSpec(*named, [1], [], [])),
        "value": Value(LowRank(down, up), ValueSpec(*named, 4, "chance", None, None)),
        "voice": Voice(LowRank(down, up / 4, bias), VoiceSpec(*named, size, 4)),
    }


def _stock(model: Any) -> Callable[[list[int]], tuple[torch.Tensor, torch.Tensor]]:
    def likeliest(ids: list[int]) -> tuple[torch.Tensor, torch.Tensor]:
        with torch.no_grad():
            return tuple(model(input_ids=torch.tensor([ids])).logits[0, -1].float().log_softmax(-1).topk(_LIKELIEST))[
                ::-1
            ]

    return likeliest


@dataclass(frozen=True)
class Positions:
    """Places in the guided LM's own replies, with its distribution and the plain LM's at each."""

    contexts: list[list[int]]
    guided: torch.Tensor
    plain: torch.Tensor

    @classmethod
    def of(cls, lm: FrozenLM, guide: Any, prompts: list[str], every: int = 4) -> "Positions":
        writer = generator(lm=lm, guides=guide, max_new_tokens=16, progress=False)
        contexts, found = [], ([], [])
        for prompt, sample in zip(writer.prompts(prompts), writer.generate(prompts), strict=True):
            ids, context = sample.token_ids or [0], prompt.context(lm.tokens)
            with lm.running():
                found[0].extend([x[0] for _, x in replayed(lm, writer.resampler.start, [prompt], [[ids]])][::every])
            found[1].extend(lm.logits_before(context, ids).log_softmax(-1)[::every])
            contexts += [context + ids[:place] for place in range(0, len(ids), every)]
        return cls(contexts, *map(torch.stack, found))

    def kept(self, likeliest: Callable[[list[int]], tuple[torch.Tensor, torch.Tensor]]) -> float:
        lost = effect = 0.0
        for context, guided, plain in zip(self.contexts, self.guided, self.plain, strict=True):
            ids, log_probs = likeliest(context)
            chances = (x.double().exp() for x in (guided[ids], log_probs, plain[ids]))
            p, q, r = (torch.cat([x, (1 - x.sum())[None]]).clamp(min=1e-7) for x in chances)
            lost, effect = lost + float(p @ (p / q).log()), effect + float(p @ (p / r).log())
        return 1 - lost / effect


def shares(
    lm: FrozenLM, guide: Any, prompts: list[str], folder: Path, formats: tuple[str, ...] = FORMATS
) -> Iterator[tuple[str, str, float | None]]:
    """For each format and engine. It is None where `merge` refuses."""
    positions, tokenizer, config = Positions.of(lm, guide, prompts), lm.tokens.tokenizer, lm.model.config
    is_dropped = config.model_type in ALWAYS_TIED and not config.tie_word_embeddings
    letter = tokenizer.encode("a")[0]
    for format in formats:
        try:
            out = steerlet.merge(guide, folder / f"steered.{format}", format=format)
        except steerlet.UserError:
            yield format, "merge", None
            continue
        model = AutoModelForCausalLM.from_pretrained(out if format == "model" else lm.name, dtype=torch.float32)
        if format != "gguf":
            stock = model if format == "model" else peft.PeftModel.from_pretrained(model, out)
            yield format, "transformers", positions.kept(_stock(stock))
        if format != "adapter" and not is_dropped:
            flags = ["--ctx-size", 512, "--parallel", 1, *(["--lora", out] if format == "gguf" else [])]
            with serving(write_gguf(model, tokenizer, folder / "base.gguf"), *flags) as server:
                yield format, "llama.cpp", positions.kept(lambda x, s=server: s.log_probs(x, _LIKELIEST, letter))


def tone(lm: FrozenLM, guide: str, target: str, folder: Path) -> None:
    """Replies to the complaints of chat.py: in steerlet, and from `folder`'s GGUF adapter on a base in 8 bits."""
    prompts, hits = requests("test") * 2, label_hits(None, target, None)
    found = {"steerlet": [x.text for x in steerlet.generate(prompts, lm=lm, guides=guide, max_new_tokens=24)]}
    stock = AutoModelForCausalLM.from_pretrained(lm.name, dtype=torch.float32)
    base, sampler = write_gguf(stock, lm.tokens.tokenizer, folder / "base.gguf", "Q8_0"), {"top_k": 50, "top_p": 1}
    for name, flags in {"llama.cpp, Q8_0": ["--lora", folder / "steered.gguf"], "the same with no adapter": []}.items():
        with serving(base, "--ctx-size", 512, "--parallel", 1, *flags) as server:
            given = {"max_tokens": 24, "temperature": 1, "min_p": 0, **sampler}
            bodies = ({"messages": [{"role": "user", "content": x}], "seed": n, **given} for n, x in enumerate(prompts))
            found[name] = [server.ask("/v1/chat/completions", x)["choices"][0]["message"]["content"] for x in bodies]
    for name, texts in found.items():
        row = share("rate", ((prompt, [hit, 1]) for prompt, hit in zip(prompts, hits(texts), strict=True)))
        print(f"{name}: {row['rate']:.1%} ({'–'.join(f'{x:.1%}' for x in row['rate_interval'])}) are {target}.")


def _show(names: list[str], found: Iterator[tuple[str, str, float | None]]) -> None:
    cells = [f"{format} in {engine} {'refused' if kept is None else f'{kept:.1%}'}" for format, engine, kept in found]
    print(f"| {' | '.join([*names, *cells])} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("guide", nargs="?", help="A trained one, as DIR[:LABEL].")
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=FORMATS)
    parser.add_argument("--target", help="Also judge this sentiment, in the replies of llama.cpp's server.")
    args = parser.parse_args()
    with TemporaryDirectory() as scratch:
        if args.guide:
            lm = generator(guides=args.guide).lm
            _show([args.guide], shares(lm, args.guide, requests("validation")[:8], Path(scratch), args.formats))
            return tone(lm, args.guide, args.target, Path(scratch)) if args.target else None
        logging.getLogger("steerlet").setLevel(logging.ERROR)
        for family, is_tied in ((family, is_tied) for family in ARCHITECTURES for is_tied in (True, False)):
            lm = tiny_lm(Path(scratch, f"{family}-{is_tied}"), family, is_tied)
            for kind, guide in random_guides(lm).items():
                found = shares(lm, guide, requests("validation")[:8], Path(scratch), args.formats)
                _show([family, "tied" if is_tied else "untied", kind], found)


if __name__ == "__main__":
    main()
