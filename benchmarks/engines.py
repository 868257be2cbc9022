"""Each format of `steerlet merge` in the engines themselves: the share of a guide's effect that each keeps.

The share is 1 − KL(guided ‖ engine) / KL(guided ‖ plain), where `guided` is what `steerlet generate` draws from.
With no guide, it takes random ones on tiny random models, tied and untied.
"""

import argparse
import json
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self

import gguf
import peft
import torch
from chat import requests
from gguf_models import write_gguf
from llama_server import Likeliest, serving
from random_lms import FAMILIES, random_guides, tiny_lm
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer

import steerlet
from steerlet.api import generator
from steerlet.evaluation.intervals import share
from steerlet.evaluation.judges import label_hits
from steerlet.lm.frozen import FrozenLM
from steerlet.replies.replay import replayed

FORMATS = ("model", "adapter", "gguf", "control-vector")
_LLAMA_CPP_FLAGS = {"gguf": "--lora", "control-vector": "--control-vector"}
#: How many next tokens an engine is asked for. All the others count as one.
_LIKELIEST = 200
#: The least probability whose log is taken. The share of all the other tokens may round to 0 or below.
_LEAST_PROBABILITY = 1e-7
#: llama.cpp loads no base of these without an output layer of its own.
_NEVER_TIED = ("gpt_neox", "gpt_oss", "olmo2", "olmo3", "olmoe", "qwen2_moe")
_SERVER_FLAGS = ("--ctx-size", 512, "--parallel", 1)

#: From a context, the likeliest next tokens and their log-probabilities
Engine = Callable[[list[int]], Likeliest]


def stock_model(name: str | Path) -> Any:
    """A model in fp32, as the class that its makers publish."""
    if hasattr(AutoConfig.from_pretrained(name), "vision_config"):
        return AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)


def in_transformers(lm: FrozenLM, merged: Path) -> Engine:
    """A merged model, or an adapter on `lm`, as `transformers` and `peft` run it."""
    if (merged / "adapter_config.json").exists():
        model = peft.PeftModel.from_pretrained(stock_model(lm.name), merged)
    else:
        model = stock_model(merged)

    def likeliest(context: list[int]) -> Likeliest:
        with torch.no_grad():
            logits = model(input_ids=torch.tensor([context])).logits[0, -1]
        log_probs, ids = logits.log_softmax(-1).topk(_LIKELIEST)
        return Likeliest(ids, log_probs)

    return likeliest


@contextmanager
def in_llama_cpp(model_folder: str | Path, scratch: Path, *flags: object) -> Iterator[Engine]:
    """A Hugging Face model, converted into the folder `scratch`, in llama-server with those flags."""
    tokenizer = AutoTokenizer.from_pretrained(model_folder)
    converted = write_gguf(stock_model(model_folder), tokenizer, scratch / "base.gguf")
    letter = tokenizer.encode("a")[0]
    with serving(converted, *_SERVER_FLAGS, *flags) as server:
        yield partial(server.log_probs, count=_LIKELIEST, letter=letter)


def merged_in_llama_cpp(lm: FrozenLM, merged: Path) -> AbstractContextManager[Engine]:
    """A merged model, or a GGUF adapter or a control vector on `lm`, in llama-server."""
    if merged.is_dir():
        return in_llama_cpp(merged, merged.parent)
    flag = _LLAMA_CPP_FLAGS[record_of(merged)["format"]]
    return in_llama_cpp(lm.name, merged.parent, flag, merged)


def record_of(merged: Path) -> dict[str, Any]:
    """What `merge` says of its file."""
    if merged.is_dir():
        return json.loads((merged / "steerlet_merge.json").read_text())
    return json.loads(gguf.GGUFReader(merged).fields["steerlet.merge"].contents())


def _with_the_rest(log_probs: Tensor) -> Tensor:
    """Some tokens' probabilities, and then that of all the others."""
    chances = log_probs.double().exp()
    return torch.cat([chances, 1 - chances.sum(0, keepdim=True)]).clamp(min=_LEAST_PROBABILITY)


def _kl(p: Tensor, q: Tensor) -> float:
    """KL(p ‖ q), from probabilities."""
    return float(p @ (p / q).log())


@dataclass(frozen=True)
class Positions:
    """Places in the guided LM's own replies, with its log-probabilities and the plain LM's at each."""

    contexts: list[list[int]]
    guided: Tensor
    plain: Tensor

    @classmethod
    def of(cls, lm: FrozenLM, guide: Any, prompts: list[str], every: int = 4) -> Self:
        """Every so many places in one reply to each prompt."""
        last_place = max(range(0, 16, every))
        writer = generator(lm=lm, guides=guide, max_new_tokens=last_place + 1, progress=False)
        contexts = []
        guided = []
        plain = []
        for prompt, sample in zip(writer.prompts(prompts), writer.generate(prompts), strict=True):
            ids = sample.token_ids or [0]
            context = prompt.context(lm.tokens)
            with lm.running():
                steps = [log_probs[0] for _, log_probs in replayed(lm, writer.resampler.start, [prompt], [[ids]])]
            guided.extend(steps[::every])
            plain.extend(lm.logits_before(context, ids).log_softmax(-1)[::every])
            contexts.extend(context + ids[:place] for place in range(0, len(ids), every))
        return cls(contexts, torch.stack(guided), torch.stack(plain))

    def kept(self, engine: Engine) -> float:
        """The share of the guide's effect that an engine keeps at these places."""
        lost = 0.0
        effect = 0.0
        for context, guided, plain in zip(self.contexts, self.guided, self.plain, strict=True):
            ids, log_probs = engine(context)
            wanted = _with_the_rest(guided[ids])
            lost += _kl(wanted, _with_the_rest(log_probs))
            effect += _kl(wanted, _with_the_rest(plain[ids]))
        return 1 - lost / effect


def shares(lm: FrozenLM, guide: Any, folder: Path, formats: Sequence[str]) -> Iterator[str]:
    """For each format, a table's cell: what `merge` prints, and what each engine keeps."""
    positions = Positions.of(lm, guide, requests("validation")[:8])
    for format in formats:
        name = "vector.gguf" if format == "control-vector" else f"steered.{format}"
        try:
            merged = steerlet.merge(guide, folder / name, format=format)
        except steerlet.UserError as refusal:
            yield f"{format}: refused ({str(refusal).partition('. ')[0]})"
            continue
        record = record_of(merged)
        cell = f"{format}: printed {record['kept']:.1%}"
        if "transformers" in record["engines"]:
            cell += f", transformers {positions.kept(in_transformers(lm, merged)):.1%}"
        if "llama.cpp" in record["engines"]:
            with merged_in_llama_cpp(lm, merged) as engine:
                cell += f", llama.cpp {positions.kept(engine):.1%}"
        yield cell


def tone(lm: FrozenLM, guide: str, target: str, folder: Path) -> None:
    """Print how many replies to the complaints of chat.py have the target sentiment.

    The replies are steerlet's, and llama.cpp's from a base in 8 bits, with and without `folder`'s GGUF adapter.
    """
    prompts = requests("test") * 2
    samples = steerlet.generate(prompts, lm=lm, guides=guide, max_new_tokens=24)
    replies = {"steerlet": [sample.text for sample in samples]}

    base = write_gguf(stock_model(lm.name), lm.tokens.tokenizer, folder / "base.gguf", "Q8_0")
    sampler = {"max_tokens": 24, "temperature": 1, "min_p": 0, "top_k": 50, "top_p": 1}
    arms = {"llama.cpp, Q8_0": ["--lora", folder / "steered.gguf"], "the same with no adapter": []}
    for arm, flags in arms.items():
        replies[arm] = []
        with serving(base, *_SERVER_FLAGS, *flags) as server:
            for seed, prompt in enumerate(prompts):
                body = {"messages": [{"role": "user", "content": prompt}], "seed": seed, **sampler}
                answer = server.ask("/v1/chat/completions", body)
                replies[arm].append(answer["choices"][0]["message"]["content"])

    hits = label_hits(None, target, None)
    for arm, texts in replies.items():
        counts = [(prompt, [hit, 1]) for prompt, hit in zip(prompts, hits(texts), strict=True)]
        row = share("rate", counts)
        low, high = row["rate_interval"]
        print(f"{arm}: {row['rate']:.1%} ({low:.1%}–{high:.1%}) are {target}.")


def _show(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def _show_family(family: str, kinds: Sequence[str], formats: Sequence[str], folder: Path) -> None:
    """Print a row for each kind of random guide, on the family's tiny LM, tied and untied."""
    for tying in ("tied", "untied"):
        if tying == "tied" and family in _NEVER_TIED:
            continue
        lm = tiny_lm(folder / f"{family}-{tying}", family, tying == "tied")
        guides = random_guides(lm)
        for kind in kinds:
            _show(family, tying, kind, *shares(lm, guides[kind], folder, formats))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("guide", nargs="?", help="A trained one, as DIR[:LABEL].")
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=FORMATS)
    parser.add_argument("--families", nargs="+", choices=FAMILIES, default=FAMILIES)
    parser.add_argument("--kinds", nargs="+", default=["lora", "vector", "value", "voice"], help="Of random guides.")
    parser.add_argument("--target", help="Also judge this sentiment, in the replies of llama.cpp's server.")
    args = parser.parse_args()
    with TemporaryDirectory() as scratch:
        folder = Path(scratch)
        if args.guide:
            lm = generator(guides=args.guide).lm
            _show(args.guide, *shares(lm, args.guide, folder, args.formats))
            if args.target:
                tone(lm, args.guide, args.target, folder)
            return
        logging.getLogger("steerlet").setLevel(logging.ERROR)
        for family in args.families:
            _show_family(family, args.kinds, args.formats, folder)


if __name__ == "__main__":
    main()
