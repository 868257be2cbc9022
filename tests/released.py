"""Commands on the stored runs, and what the release of format version 1 printed and trained for each.

`python tests/released.py` with that release installed adds the cases that have no record yet. None is written again.
"""

import contextlib
import csv
import io
import json
import os
import re
import shlex
import shutil
import tempfile
from pathlib import Path

import tiny
import torch
import yaml
from store_runs import HOME, STREAMED, training

import steerlet
from steerlet.cli.main import run

RUNS = ("energy", "attribute", "language_model", "residual_lm", "bridge_encoder", "bridge_decoder")
RECORD = HOME / "released.json"
_WRITE = "generate --prompts prompts.txt --samples 2 --max_new_tokens 6 --json --device cpu"
_PLAN = "generate --plan bridge_decoder --samples 2 --json --device cpu"
_STEER = "--prompts prompts.txt --samples 2 --max_new_tokens 4 --strengths [2] --fluency_lm language_model"
_COMMANDS = [
    f"{_WRITE} --lm lm",
    f"{_WRITE} --lm lm --top_k 0 --top_p 0.8 --temperature 0.7 --seed 3",
    f"{_WRITE} --lm language_model --greedy",
    f"{_WRITE} --energy energy:2 --candidates 4",
    f"{_WRITE} --energy energy --candidates 4 --resample blocks --block_tokens 2",
    f"{_WRITE} --energy energy:30 --candidates 4 --resample smc --block_tokens 2",
    f"{_WRITE} --lm lm --words words.txt",
    f"{_WRITE} --lm lm --words words.txt:-1 --method weighted --candidates 3",
    f"{_WRITE} --attribute attribute:odd --words words.txt --strength 0.5 --candidates 2",
    f"{_WRITE} --attribute attribute:even:-1 --pplm.stepsize 0.05 --pplm.window_length 2",
    f"{_WRITE} --attribute attribute:odd --lm language_model --candidates 3",
    f"{_WRITE} --residual residual_lm --words words.txt",
    f"{_WRITE} --lm lm --coherence bridge_encoder --scorer judge:odd --pick best --candidates 3",
    f"{_PLAN} --sentences 3 --max_new_tokens 12",
    f"{_PLAN} --sentences 3 --max_new_tokens 8 --last 'Police denied again.' --plan_shape bridge",
    f"{_PLAN} --force_length --max_new_tokens 60",
    f"{_PLAN} --infill --prompt 'Police denied again. ___ Police visited again.' --max_new_tokens 6",
    f"{_PLAN} --words words.txt --energy energy --coherence bridge_decoder --candidates 2 --max_new_tokens 8",
    "generate --lm lm --skeleton story.txt --max_new_tokens 5 --device cpu",
    "generate --energy energy --prompt Police --samples 2 --device cpu",
    "generate --lm lm --prompt Police --candidates 3",
    "generate --energy attribute --prompt Police",
    *(f"score {name} few.jsonl --json --device cpu" for name in ("energy", "attribute", "bridge_encoder")),
    "score bridge_decoder few.jsonl --device cpu",
    "score residual_lm few.jsonl --device cpu",
    "evaluate energy --compare language_model --compare residual_lm --prefixes 3 --candidates 4 --block_tokens 2 "
    "--position_prefixes 1 --split validation --json --device cpu",
    f"evaluate attribute --judge judge {_STEER} --json --device cpu",
    f"evaluate --words words.txt --lm lm --judge judge {_STEER} --json --device cpu",
    "evaluate bridge_encoder --pooled [] --json --device cpu",
    "evaluate bridge_decoder --documents 2 --json --device cpu",
    "evaluate residual_lm",
    "compare --prompts prompts.txt --arm '--words words.txt' --arm '--energy energy' --shared '--lm lm "
    "--max_new_tokens 4' --strengths [1,2] --target odd --judge judge --fluency_lm language_model --json --device cpu",
    "inspect corpus.jsonl",
    "inspect few.jsonl --dump",
    "prepare --config attribute --model.lm lm --data.source corpus.jsonl --data.max_tokens 16",
    *(f"train --config {recipe} --print_config" for recipe in RUNS),
]
# Each case is one command, or several in turn.
CASES = [
    *([command] for command in _COMMANDS),
    ["import-pplm head.pt head.json --out imported", "score imported few.jsonl --json --device cpu"],
    ["sheet one.jsonl other.jsonl", "tally sheet.csv", "tally sheet.csv --json"],
]
_VARIES = ("tokens_per_second",)
_SHORTENED = "generate --prompts prompts.txt --attribute attribute:odd --words words.txt --energy energy --residual "
JOB = (
    f"{_SHORTENED}residual_lm --coherence bridge_encoder --scorer judge:odd --candidates 2 --out job.jsonl --device cpu"
)


def lay_out(folder):
    """The stored runs, and the inputs that the commands name."""
    shutil.copytree(HOME, folder, dirs_exist_ok=True)
    (folder / "prompts.txt").write_text("Police denied again. A farmer praised again. Police visited again. A\nThe\n")
    (folder / "words.txt").write_text("mayor\nbridge\nschools\n")
    (folder / "story.txt").write_text("Police denied again.\nThe mayor visited again.\n")
    tiny.write_jsonl(folder / "few.jsonl", [*tiny.documents(2, seed=9), "Police", ""])
    for name in ("one", "other"):
        tiny.write_rows(folder / f"{name}.jsonl", [{"prompt": str(n), "text": f"{name} {n}"} for n in range(9)])
    waves = torch.arange(16.0).sin().view(2, 8)
    torch.save({"mlp.weight": waves, "mlp.bias": torch.zeros(2)}, folder / "head.pt")
    meta = {"class_size": 2, "class_vocab": {"a": 0, "b": 1}, "pretrained_model": "lm"}
    (folder / "head.json").write_text(json.dumps(meta))
    lm = steerlet.load_lm(folder / "lm", device="cpu")
    lm.model.config.id2label = {0: "even", 1: "odd"}
    judge = tiny.transformers.GPT2ForSequenceClassification(lm.model.config)
    judge.transformer, judge.score.weight.data = lm.model.transformer, waves
    tiny.save(folder / "judge", judge, lm.tokens.tokenizer)


def _fill_in(sheet):
    with sheet.open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.reader(file))
    for number, row in enumerate(rows[1:]):
        row[-1] = "AB"[("one" in row[2]) == (number < 2)]
    with sheet.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows(rows)


def printed(args):
    with contextlib.redirect_stdout(out := io.StringIO()):
        try:
            code = run(args)
        except SystemExit as stop:
            code = stop.code
    return code, out.getvalue().replace(f"{Path.cwd().resolve()}/", "")


def output(case):
    """Each command's exit code and standard output, parsed where it is JSON or YAML."""
    found = []
    for args in map(shlex.split, case):
        code, text = printed(args)
        if args[0] == "sheet":
            _fill_in(Path("sheet.csv"))
        if "--json" in args:
            text = [{k: v for k, v in json.loads(line).items() if k not in _VARIES} for line in text.splitlines()]
        found.append([code, yaml.safe_load(text) if "--print_config" in args else text])
    return found


def flags(command):
    return sorted(set(re.findall(r"^  (?:-\w, )?(--[\w.]+)", printed([*shlex.split(command), "--help"])[1], re.M)))


def trained(recipe, is_resumed, is_streamed=False):
    """A few numbers that change with any weight, after a run from nothing or four more steps of the stored one."""
    more = ["--trainer.max_steps=8", "--trainer.accumulate_grad_batches=2"] if is_resumed else ["--run_dir=new"]
    more += ["--data.version=1"] * (not is_resumed and "--data.version" in flags(f"train --config {recipe}"))
    assert printed([*training(recipe), *more, *STREAMED * is_streamed])[0] == 0
    folder = Path("streamed" if is_streamed else recipe if is_resumed else "new")
    state = torch.load(folder / "checkpoints/last.ckpt", weights_only=True)["state_dict"]
    # A key's bias has no true gradient, so AdamW moves it by the sign of rounding errors.
    sums = {k: float(v.flatten().double() @ torch.arange(v.numel()).double().cos()) for k, v in state.items()}
    return {
        "weights": {name: 0 if name.endswith(("c_attn.bias", "out.bias")) else sums[name] for name in sums},
        "results": json.loads((folder / "results.json").read_text()),
        "files": sorted(str(path.relative_to(folder)) for path in folder.rglob("[!.]*")),
    }


def job():
    assert printed(shlex.split(JOB))[0] == 0
    return {name: Path(name).read_text() for name in ("job.jsonl", "job.jsonl.job")}


HELPS = [*["generate", "score", "evaluate", "compare", "sheet", "tally", "import-pplm", "inspect", "prepare"]]
HELPS += [f"train --config {recipe}" for recipe in RUNS]
WORK = {
    **{"; ".join(case): lambda case=case: output(case) for case in CASES},
    **{f"{command} --help": lambda command=command: flags(command) for command in HELPS},
    **{f"resume {recipe}": lambda recipe=recipe: trained(recipe, True) for recipe in RUNS},
    **{f"start {recipe}": lambda recipe=recipe: trained(recipe, False) for recipe in RUNS},
    "resume a stream": lambda: trained("energy", True, is_streamed=True),
    "job": job,
}

if __name__ == "__main__":
    torch.set_num_threads(1)
    record = json.loads(RECORD.read_text()) if RECORD.exists() else {}
    for name in (name for name in WORK if name not in record):
        with tempfile.TemporaryDirectory() as root, contextlib.chdir(root):
            os.environ["STEERLET_CACHE"] = f"{root}/cache"
            lay_out(Path(root))
            record[name] = WORK[name]()
    RECORD.write_text("{\n" + ",\n".join(f"{json.dumps(k)}: {json.dumps(v)}" for k, v in record.items()) + "\n}\n")
