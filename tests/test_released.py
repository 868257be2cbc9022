"""Each command prints what the release did, takes its flags, and trains to its weights."""

import json
import shlex
import shutil
from pathlib import Path

import pytest
import safetensors.torch
from released import JOB, RECORD, WORK, lay_out

THEN = json.loads(RECORD.read_text())


@pytest.fixture(scope="module")
def laid_out(tmp_path_factory):
    lay_out(folder := tmp_path_factory.mktemp("released"))
    return folder


@pytest.fixture(autouse=True)
def _among_the_stored_runs(laid_out, tmp_path, monkeypatch):
    shutil.copytree(laid_out, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


def assert_alike(now, then, place=""):
    """Equal, but for new keys and the rounding of another processor."""
    if isinstance(then, dict):
        assert now.keys() >= then.keys(), place
        for key in then:
            assert_alike(now[key], then[key], f"{place}/{key}")
    elif isinstance(then, list):
        assert len(now) == len(then), place
        for index, pair in enumerate(zip(now, then, strict=True)):
            assert_alike(*pair, f"{place}/{index}")
    else:
        assert now == (pytest.approx(then, rel=2e-3, abs=2e-3) if isinstance(then, float) else then), place


@pytest.mark.parametrize("name", [name for name in WORK if name != "job"])
def test_it_is_as_released(name):
    now = WORK[name]()
    if name.endswith("--help"):
        assert set(now) >= set(THEN[name]) > {"--help"}
    elif name.startswith("evaluate energy"):
        ((code, rows),) = now
        assert_alike([[code, [row for row in rows if row["table"] != "Accuracy"]]], THEN[name])  # That table is new.
    elif name == "train --config energy --print_config":
        negatives = now[0][1]["negatives"]
        assert negatives["compile"] is None  # A long run on a GPU may now be compiled, if it is new.
        negatives["compile"] = False
        assert_alike(now, THEN[name])
    else:
        assert_alike(now, THEN[name])


@pytest.mark.parametrize(
    "retrained", [None, "judge/model", *(f"{run}/export/weights" for run in ("energy", "attribute", "residual_lm"))]
)
def test_a_batch_that_the_release_began_goes_on_under_the_same_weights_alone(cli, retrained):
    first, second = THEN["job"]["job.jsonl"].splitlines(keepends=True)
    Path("job.jsonl").write_text(first)
    Path("job.jsonl.job").write_text(THEN["job"]["job.jsonl.job"])
    if retrained:
        weights = safetensors.torch.load_file(path := f"{retrained}.safetensors")
        safetensors.torch.save_file({name: 2 * values for name, values in weights.items()}, "doubled")
        shutil.move("doubled", path)
        assert "has changed" in cli(*shlex.split(JOB), code=2).err
    else:
        cli(*shlex.split(JOB))
        assert_alike(json.loads(Path("job.jsonl").read_text().removeprefix(first)), json.loads(second))
