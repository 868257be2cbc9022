"""Other people's clients against `steerlet serve`: LangChain's ChatOpenAI, and lm-evaluation-harness.

The harness answers questions from a local file, through the server and by itself. It needs
`pip install "lm-eval[api]" langchain-openai`.
"""

import argparse
import json
import tempfile
from itertools import islice
from pathlib import Path

from serving import serving

from steerlet.data.everyday import read_questions


def langchain(url: str) -> None:
    from langchain_openai import ChatOpenAI

    chat = ChatOpenAI(base_url=url, model="steerlet", api_key="none", max_tokens=16, seed=0, presence_penalty=0.5)
    whole, streamed = chat.invoke("Name a river.").content, "".join(x.content for x in chat.stream("Name a river."))
    scored = chat.bind(logprobs=True).invoke("Name a river.").response_metadata["logprobs"]["content"]
    print(f"LangChain: {whole!r}. Streamed alike: {whole == streamed}. Log-probabilities: {len(scored)}.")
    print(f"A batch: {[reply.content for reply in chat.batch(['Say yes.', 'Say no.'])]}")


def harness(url: str, lm: str, questions: Path | None, count: int, root: Path) -> None:
    import lm_eval

    rows = (vars(question) for question in islice(read_questions(questions), count))
    (root / "questions.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    data = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(root / "questions.jsonl")}}}
    data.update(test_split="test", doc_to_text="Question: {{text}}\nAnswer:")
    choosing = {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": "answer"}
    writing = {"output_type": "generate_until", "doc_to_target": "{{choices[answer]}}"}
    writing["generation_kwargs"] = {"until": ["\n"], "max_gen_toks": 6, "do_sample": False, "temperature": 0.0}
    tasks = [
        {"task": "choosing", **data, **choosing, "metric_list": [{"metric": "acc"}]},
        {"task": "writing", **data, **writing, "metric_list": [{"metric": "exact_match"}]},
    ]
    served = {"model": "steerlet", "tokenizer": lm, "base_url": f"{url}completions", "num_concurrent": 4}
    ways = {"local-completions": served, "hf": {"pretrained": lm, "dtype": "float32", "device": "cpu"}}
    found = [lm_eval.simple_evaluate(name, given, [dict(x) for x in tasks]) for name, given in ways.items()]
    for name, one in zip(ways, found, strict=True):
        print(f"{name}: accuracy {one['results']['choosing']['acc,none']:.1%} on {count} questions.")
    chosen, written = (
        [[x["filtered_resps"] for x in one["samples"][task]] for one in found] for task in ("choosing", "writing")
    )
    gaps = (abs(a[0] - b[0]) for ours, theirs in zip(*chosen, strict=True) for a, b in zip(ours, theirs, strict=True))
    alike = sum(a == b for a, b in zip(*written, strict=True))
    print(f"Log-likelihoods differ by at most {max(gaps):.1g} nats. {alike} of {count} greedy answers are the same.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lm", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--questions", type=Path, help="By default the built-in ones.")
    parser.add_argument("--count", type=int, default=40)
    args = parser.parse_args()
    with serving(["--lm", args.lm]) as (client, _), tempfile.TemporaryDirectory() as root:
        langchain(str(client.base_url))
        harness(str(client.base_url), args.lm, args.questions, args.count, Path(root))


if __name__ == "__main__":
    main()
