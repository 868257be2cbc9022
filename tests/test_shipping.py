"""Each format of `steerlet merge`, loaded by `transformers`, by `peft`, and by llama.cpp where that is installed."""

import json
import shutil
from pathlib import Path

import engines
import gguf
import llama_server
import pytest
import torch

import steerlet
from steerlet.generation.calibration import kl_divergence
from steerlet.lm.low_rank import Factors
from steerlet.shipping import merge

PROMPTS = ["The lake", "A long flight is", "My printer"]
needs_llama_cpp = pytest.mark.skipif(not shutil.which(llama_server.PROGRAM), reason="it needs llama.cpp")


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    lm = engines.tiny_lm(tmp_path_factory.mktemp("llama"), "llama", True)
    return lm, engines.random_guides(lm)


def record(out):
    return json.loads((out / merge.RECORD).read_text())


@pytest.mark.parametrize(
    ("family", "is_tied", "kind", "is_on_output"),
    [
        ("llama", True, "vector", False),
        ("llama", True, "voice", False),
        ("qwen3", False, "voice", True),
        ("gemma2", True, "vector", False),
        ("cohere", False, "value", False),
    ],
)
def test_an_adapter_keeps_the_effect_on_modules_that_vllm_takes(tmp_path, family, is_tied, kind, is_on_output):
    lm = engines.tiny_lm(tmp_path / "lm", family, is_tied)
    ((*_, kept),) = engines.shares(lm, engines.random_guides(lm)[kind], PROMPTS, tmp_path, ["adapter"])
    found, config = record(out := tmp_path / "steered.adapter"), json.loads((out / "adapter_config.json").read_text())
    assert kept > 0.6 and found["kept"] == pytest.approx(kept, abs=0.12)
    assert f"{found['kept']:.1%}" in (card := (out / "README.md").read_text()) and "vllm serve" in card
    modules = {name.rpartition(".")[2] for name in config["target_modules"]}
    assert config["r"] <= 16 and modules - {"o_proj", "down_proj"} == ({"lm_head"} if is_on_output else set())


@needs_llama_cpp
@pytest.mark.parametrize(
    ("family", "is_tied", "kind"),
    [
        ("llama", True, "voice"),
        ("qwen3", False, "value"),
        ("gemma2", True, "value"),
        ("gemma3_text", True, "vector"),
        ("phi3", False, "vector"),
        ("cohere", True, "voice"),
    ],
)
def test_llama_cpp_keeps_the_effect(tmp_path, family, is_tied, kind):
    lm = engines.tiny_lm(tmp_path / "lm", family, is_tied)
    found = list(engines.shares(lm, engines.random_guides(lm)[kind], PROMPTS, tmp_path, ["model", "gguf"]))
    assert len(found) == 3 and all(kept > 0.5 for *_, kept in found), found


def test_a_sum_of_guides_is_one_gguf_file_that_only_a_merge_replaces(cli, llama):
    for kind, guide in llama[1].items():
        guide.save(kind)
    args = ["merge", "--guide=vector", "--guide=value:-0.5", "--format=gguf"]
    for _ in range(2):
        assert "llama-server --model BASE.gguf --lora" in cli(*args, "--out=a.gguf").err
    reader = gguf.GGUFReader("a.gguf")
    assert {"blk.1.ffn_down.weight.lora_a", "blk.2.ffn_down.weight.lora_b"} <= {one.name for one in reader.tensors}
    assert [reader.fields[x].contents() for x in ("general.architecture", "adapter.type")] == ["llama", "lora"]
    assert "Share of the effect kept" in reader.fields["general.description"].contents()
    assert str(Path(llama[0].name).parent).encode() not in Path("a.gguf").read_bytes()
    engines.write_gguf(llama[0].model, None, base := Path("base.gguf"))
    before = base.read_bytes()
    for out in ("base.gguf", "vector", "new.txt"):
        assert "is neither" in cli(*args, "--out", out, code=2).err
    assert base.read_bytes() == before
    assert "no adapter on the output layer" in cli(*args, "--out=b.gguf", "--output_layer=true", code=2).err
    assert "nothing to merge" in cli("merge", "--guide=vector:0", "--out=none", code=2).err


def test_an_lm_that_llama_cpp_would_tie_is_refused(tmp_path):
    lm = engines.tiny_lm(tmp_path / "lm", "cohere", False)
    with pytest.raises(steerlet.UserError, match="Use --format adapter"):
        steerlet.merge(engines.random_guides(lm)["vector"], tmp_path / "a.gguf", format="gguf")


def test_a_file_that_would_do_nothing_is_not_written(llama, tmp_path, monkeypatch):
    out = steerlet.merge(llama[1]["vector"], tmp_path / "out", format="adapter")
    before, write = {path: path.read_bytes() for path in out.iterdir()}, merge.write_adapter

    def lossy(folder, changes, *more):
        write(folder, {name: Factors(down, 0.1 * up) for name, (down, up) in changes.items()}, *more)

    monkeypatch.setattr(merge, "write_adapter", lossy)
    with pytest.raises(steerlet.UserError, match=r"so it is not written\. Use --format model"):
        steerlet.merge(llama[1]["vector"], out, format="adapter")
    assert {path: path.read_bytes() for path in out.iterdir()} == before


@pytest.mark.parametrize("format", ["model", "adapter"])
def test_it_carries_the_files_that_converters_need(tmp_path, format):
    lm = engines.tiny_lm(tmp_path / "lm", "phi3", False)
    extras = ["tokenizer.model", "preprocessor_config.json", "processor_config.json", "chat_template.json", "LICENSE"]
    for name in [*extras, "notes.txt"]:
        (tmp_path / "lm" / name).write_text("{}")
    out = steerlet.merge(engines.random_guides(lm)["value"], tmp_path / "out", format=format)
    assert {*extras, "tokenizer.json"} <= set(record(out)["files"]) and not (out / "notes.txt").exists()


def test_a_lower_rank_is_the_nearest_one():
    down, up = torch.randn(2, 9, 5, generator=torch.Generator().manual_seed(0))
    u, sizes, v = torch.linalg.svd(up @ down.T)
    found = Factors(down, up).of_rank(2)
    torch.testing.assert_close(found.up @ found.down.T, u[:, :2] * sizes[:2] @ v[:2], atol=1e-4, rtol=0)


def test_a_distribution_of_nan_is_not_near_any():
    log_p = torch.zeros(2, 3).log_softmax(-1)
    assert not kl_divergence(log_p, log_p * torch.nan) < 1
