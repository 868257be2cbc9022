"""Other people's clients against `steerlet serve`: LangChain's ChatOpenAI, and lm-evaluation-harness.

The harness answers questions from a local file, through the server and by itself. It needs
`pip install "lm-eval[api]" langchain-openai`.
"""

import argparse
import json
import tempfile
from itertools import islice
from pathlib import Path
from typing import Any

from serving import serving

from steerlet.data.everyday import read_questions


def langchain(url: str) -> None:
    from langchain_openai import ChatOpenAI

    chat = ChatOpenAI(base_url=url, model="steerlet", api_key="none", max_tokens=16, seed=0, presence_penalty=0.5)
    request = "Name a river."
    whole = chat.invoke(request).content
    streamed = "".join(chunk.content for chunk in chat.stream(request))
    scored = chat.bind(logprobs=True).invoke(request).response_metadata["logprobs"]["content"]
    print(f"LangChain: {whole!r}. Streamed alike: {whole == streamed}. Log-probabilities: {len(scored)}.")
    print(f"A batch: {[reply.content for reply in chat.batch(['Say yes.', 'Say no.'])]}")


def _tasks(questions: Path) -> list[dict[str, Any]]:
    """The harness's configs for a file of questions: one task chooses among the answers, and one writes its own."""
    data = {
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(questions)}},
        "test_split": "test",
        "doc_to_text": "Question: {{text}}\nAnswer:",
    }
    choosing = {
        "task": "choosing",
        "output_type": "multiple_choice",
        "doc_to_choice": "choices",
        "doc_to_target": "answer",
        "metric_list": [{"metric": "acc"}],
    }
    writing = {
        "task": "writing",
        "output_type": "generate_until",
        "doc_to_target": "{{choices[answer]}}",
        "generation_kwargs": {"until": ["\n"], "max_gen_toks": 6, "do_sample": False, "temperature": 0.0},
        "metric_list": [{"metric": "exact_match"}],
    }
    return [data | choosing, data | writing]


def _responses(results: dict[str, Any], task: str) -> list[Any]:
    return [sample["filtered_resps"] for sample in results["samples"][task]]


def harness(url: str, lm: str, questions: Path | None, count: int, root: Path) -> None:
    import lm_eval

    path = root / "questions.jsonl"
    with path.open("w") as file:
        for question in islice(read_questions(questions), count):
            print(json.dumps(vars(question)), file=file)

    def evaluated(way: str, **arguments: Any) -> dict[str, Any]:
        results = lm_eval.simple_evaluate(way, arguments, _tasks(path))
        print(f"{way}: accuracy {results['results']['choosing']['acc,none']:.1%} on {count} questions.")
        return results

    served = evaluated(
        "local-completions", model="steerlet", tokenizer=lm, base_url=f"{url}completions", num_concurrent=4
    )
    local = evaluated("hf", pretrained=lm, dtype="float32", device="cpu")

    gaps = []
    for ours, theirs in zip(_responses(served, "choosing"), _responses(local, "choosing"), strict=True):
        for (our_log_likelihood, _), (their_log_likelihood, _) in zip(ours, theirs, strict=True):
            gaps.append(abs(our_log_likelihood - their_log_likelihood))
    alike = 0
    for ours, theirs in zip(_responses(served, "writing"), _responses(local, "writing"), strict=True):
        if ours == theirs:
            alike += 1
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
