"""How the two scanners of text scale: the Markdown cleaner with a note's length, and a ban with a real vocabulary.

Each figure is a ratio of processor times within one run.
"""

import argparse
import time
from collections.abc import Callable

import steerlet
from steerlet.data.words import read_words, topics
from steerlet.guides.voice.prose import prose_of

MARKS = ("```python\n", "```python\n\nProse.\n\n", "<!-- a\n", "%% a\n\n", "[[a ", "> a\n", "[a](", "*a ", "<style> ")
PHRASES = ("cutting-edge", "a testament to", "rich tapestry", "it is important to note", "in the realm of", "—")


def seconds(work: Callable[..., object], *args: object, **kwargs: object) -> float:
    start = time.process_time()
    work(*args, **kwargs)
    return time.process_time() - start


def time_markdown() -> None:
    for mark in MARKS:
        short = seconds(prose_of, mark * 7_500)
        long = seconds(prose_of, mark * 30_000)
        print(f"30,000 of {mark!r} take {long:.2f} s, which is {long / short:.1f} times as long as 7,500.")


def time_ban(name: str) -> None:
    """The first call under a ban also judges the whole vocabulary, once."""
    ban = [*PHRASES, *(word for topic in topics() for word in read_words(topic).words)]
    options = {"lm": steerlet.load_lm(name), "chat": True, "samples": 8, "max_new_tokens": 64, "progress": False}
    steerlet.generate("Hello", **options)
    plain = seconds(steerlet.generate, "Write a long story.", **options)
    for seed, call in enumerate(("first", "second")):
        banned = seconds(steerlet.generate, "Write a long story.", ban=ban, seed=seed, **options)
        print(f"With {len(ban)} phrases, the {call} call takes {banned / plain:.2f} times as long as one with no ban.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=("markdown", "ban"))
    parser.add_argument("--lm", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    args = parser.parse_args()
    if args.what == "markdown":
        time_markdown()
    else:
        time_ban(args.lm)


if __name__ == "__main__":
    main()
