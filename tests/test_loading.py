"""LMs as people bring them: adapters, odd tokenizers, spread models, and names on the Hub."""

import json
import os
import shutil
import stat
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import accelerate
import huggingface_hub
import peft
import pytest
import safetensors.torch
import tiny
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from test_steering import PROMPTS, WORDS, sine_head
from tokenizers import Tokenizer, decoders, normalizers
from tokenizers.models import BPE

import steerlet
from steerlet import storage
from steerlet.lm import loading
from steerlet.lm.variants import kl_from_fp32
from steerlet.models.pretrained import pretrained
from steerlet.tokenization.tokens import Tokens

AutoLM = transformers.AutoModelForCausalLM


def written(lm, **arguments):
    samples = steerlet.generate(
        PROMPTS[0], lm=lm, **{"greedy": True, "max_new_tokens": 6, "device": "cpu", **arguments}
    )
    return samples[0].token_ids


def stock_tokens(model, tokens):
    context = torch.tensor([tokens.context(tokens.encode(PROMPTS[:1])[0])])
    whole = model.generate(
        input_ids=context, attention_mask=torch.ones_like(context), do_sample=False, max_new_tokens=6
    )
    return whole[0, context.shape[1] :].tolist()


@pytest.fixture(scope="module")
def adapter(models, tmp_path_factory):
    """With no tokenizer files."""
    torch.manual_seed(1)
    config = peft.LoraConfig(r=4, lora_alpha=64, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    base = AutoLM.from_pretrained(models["llama"], dtype=torch.float32)
    return tiny.save(tmp_path_factory.mktemp("adapter"), peft.get_peft_model(base, config))


def test_an_adapter_writes_what_it_does_in_transformers(models, adapter):
    tokens, stock = Tokens.load(models["llama"]), AutoLM.from_pretrained(adapter, dtype=torch.float32)
    live = peft.PeftModel.from_pretrained(AutoLM.from_pretrained(models["llama"], dtype=torch.float32), adapter)
    lent = steerlet.load_lm(live, tokenizer=tokens.tokenizer)
    assert written(adapter) == written(lent) == stock_tokens(stock, tokens) != written(models["llama"])
    assert written(adapter, words=WORDS) == written(lent, words=WORDS) != written(adapter)


@pytest.mark.parametrize("recipe", ["language_model", "residual_lm", "energy"])
def test_what_is_trained_from_an_adapter_starts_as_the_adapted_lm(cli, adapter, corpus, recipe):
    given = {"model.lm": adapter, "model.lr": 0, "data.source": corpus, "trainer.accelerator": "cpu", "run_dir": "run"}
    causal = {"model.network": "causal", "data.prefix_tokens": 8, "data.continuation_tokens": 6}
    given.update(causal if recipe == "energy" else {"data.max_tokens": 8})
    cli("train", "--config", recipe, "--config=smoke", *tiny.flags(given))
    if recipe == "energy":
        found = steerlet.load("run", device="cpu").network.backbone.layers[0].mlp.down_proj
        stock = AutoLM.from_pretrained(adapter, dtype=torch.float32).model.layers[0].mlp.down_proj
        torch.testing.assert_close(found(torch.eye(48)), stock(torch.eye(48)), atol=1e-4, rtol=0)
    else:
        assert (written("run") if recipe == "language_model" else written(None, residual="run")) == written(adapter)


def test_a_hook_on_a_lent_model_is_obeyed(models):
    model, tokens = AutoLM.from_pretrained(models["gpt2"]), Tokens.load(models["gpt2"])
    model.transformer.h[0].mlp.register_forward_hook(lambda _, __, output: -output)
    lent = steerlet.load_lm(model, tokenizer=tokens.tokenizer)
    assert written(lent) == stock_tokens(model, tokens) != written(models["gpt2"])


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_a_model_that_device_map_has_spread_generates_and_steers(models, name, tmp_path):
    whole = steerlet.load_lm(models[name], device="cpu")
    room = accelerate.utils.compute_module_sizes(whole.model)[""] * 0.9
    spread = {"device_map": "auto", "max_memory": {"cpu": int(room)}, "offload_folder": tmp_path}
    model = AutoLM.from_pretrained(models[name], dtype=torch.float32, **spread)
    assert "disk" in model.hf_device_map.values()
    lm = steerlet.load_lm(model, tokenizer=whole.tokens.tokenizer)
    assert lm.fingerprint == whole.fingerprint
    for guide in ({}, {"words": WORDS}, {"attribute": (sine_head(whole, 0.5), "1")}):
        assert written(lm, **guide) == written(whole, **guide)
    assert stock_tokens(model, whole.tokens) == written(models[name], device="auto")


@pytest.fixture(scope="module")
def in_bytes():
    """As Llama 2's tokenizer, which spells rare characters in bytes."""
    pieces = ["<unk>", "<s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁今天的a。"]
    core = Tokenizer(BPE({piece: i for i, piece in enumerate(pieces)}, [], unk_token="<unk>", byte_fallback=True))
    core.normalizer = normalizers.Replace(" ", "▁")
    core.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    return Tokens(transformers.PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", unk_token="<unk>"))


def test_characters_in_bytes_survive_a_cut_before_and_after_them(in_bytes):
    prompt, text = in_bytes.encode(["今天的雷暴雨", "淹没街道。"])
    assert in_bytes.decode(text, prompt) == "淹没街道。"
    assert in_bytes.decode(text[:-2], prompt) == "淹没街\ufffd"


@given(*[st.text("今天雷暴é🌧a ", max_size=8)] * 2)
def test_any_continuation_in_bytes_decodes_to_itself(in_bytes, prompt, text):
    before, ids = in_bytes.encode([prompt, text])
    assert in_bytes.decode(ids, before) == text


def test_a_token_that_the_model_lacks_is_refused_where_it_is_used(cli, models, tmp_path):
    tokenizer = Tokens.load(models["gpt2"]).tokenizer
    tokenizer.add_tokens(["steerword"])
    folder = tiny.save(shutil.copytree(models["gpt2"], tmp_path / "lm"), tokenizer)
    assert "has more tokens" in cli("generate", "--lm", folder, "--prompt", "The steerword", code=2).err
    assert written(folder) == written(models["gpt2"])


@pytest.mark.parametrize("guide", [{}, {"words": WORDS}])
def test_ids_that_the_tokenizer_lacks_are_never_written(models, tmp_path, guide):
    tokenizer = Tokens.load(models["gpt2"]).tokenizer
    folder = tiny.save(tmp_path, tiny.causal_model("llama", 2 * len(tokenizer)), tokenizer)
    samples = steerlet.generate("A", lm=folder, samples=8, top_k=0, max_new_tokens=8, **guide)
    assert 300 < max(token for sample in samples for token in sample.token_ids) < len(tokenizer)


def test_steering_works_inside_a_callers_inference_mode(models):
    with torch.inference_mode():
        found = written(models["gpt2"], words=WORDS)
    assert found == written(models["gpt2"], words=WORDS)


@pytest.mark.parametrize(("name", "loads"), [("llama", [torch.bfloat16]), ("gpt2", [torch.bfloat16, torch.float32])])
def test_bf16_tells_its_kl_and_loads_fp32_only_where_that_is_stored(models, name, loads, monkeypatch, caplog):
    exact = steerlet.load_lm(models[name], device="cpu")
    seen, load = [], loading.pretrained_weights
    monkeypatch.setattr(loading, "pretrained_weights", lambda *args: seen.append(args[3]) or load(*args))
    assert written(models[name], precision="bf16", words=WORDS)
    assert seen == loads
    low = steerlet.load_lm(models[name], device="cpu", precision="bf16")
    assert f"{kl_from_fp32(exact.model, low):.2g} nats" in caplog.messages[0]


def test_guides_that_name_one_lm_share_it(models, train, monkeypatch):
    train("light", {"model.network": "light"})
    seen, load = [], loading.pretrained_weights
    monkeypatch.setattr(loading, "pretrained_weights", lambda *args: seen.append(args[1]) or load(*args))
    assert written(models["gpt2"], energy="light", greedy=False, candidates=2)
    assert seen == [models["gpt2"]]


def test_no_two_threads_load_at_once():
    together = threading.Barrier(2)

    class Slow:
        @staticmethod
        def from_pretrained(*_, **__):
            with pytest.raises(threading.BrokenBarrierError):
                together.wait(0.2)
            return "alone"

    with ThreadPoolExecutor(2) as threads:
        assert list(threads.map(pretrained, [Slow] * 2, ["a/b"] * 2)) == ["alone"] * 2


def test_no_model_takes_kernels_from_the_hub(models, trained):
    lent = steerlet.load_lm(AutoLM.from_pretrained(models["llama"]), tokenizer=Tokens.load(models["llama"]).tokenizer)
    held = [lent.model, steerlet.load_lm(models["llama"]).model, steerlet.load(trained).network.backbone]
    assert not any(model.use_kernels for model in held)


@pytest.fixture
def push(tmp_path, monkeypatch):
    """Makes a folder the latest commit of a repository, in a Hub cache of the test's own."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))

    def call(repository, folder, digit):
        home = tmp_path / "hub" / f"models--{repository.replace('/', '--')}"
        shutil.copytree(folder, home / "snapshots" / (digit * 40))
        (home / "refs").mkdir(exist_ok=True)
        (home / "refs/main").write_text(digit * 40)
        return home / "snapshots" / (digit * 40)

    return call


def test_a_run_and_its_export_keep_the_commit_that_they_began_with(models, train, push, tmp_path):
    first, names = push("lab/lm", models["gpt2"], "a"), {"model.lm": "lab/lm", "model.encoder": "lab/encoder"}
    push("lab/encoder", models["roberta"], "c")
    train("run", names)
    before = steerlet.generate("A", energy="run", candidates=2)
    push("lab/lm", models["other_gpt2"], "b"), push("lab/encoder", models["bert"], "d")
    assert steerlet.generate("A", energy="run", candidates=2) == before
    assert "Resuming from step 6" in train("run", {**names, "trainer.max_steps": 7}).err
    assert json.loads(Path("run/results.json").read_text())["commits"] == {"lab/lm": "a" * 40, "lab/encoder": "c" * 40}
    assert written(f"lab/lm@{'a' * 40}") == written(models["gpt2"]) != written("lab/lm")

    shutil.rmtree(first)  # With the commit gone, the fingerprint decides.
    assert "the LM changed" in train("run", {**names, "trainer.max_steps": 8}, code=2).err
    push("lab/lm", models["gpt2"], "e")
    train("run", {**names, "trainer.max_steps": 8})


def test_an_adapter_on_the_hub_loads_before_it_has_been_downloaded(adapter, push, monkeypatch):
    def download(repository, filename, **_):
        if not Path(adapter, filename).exists():
            raise huggingface_hub.errors.LocalEntryNotFoundError(filename)
        return shutil.copy(Path(adapter, filename), snapshot)

    snapshot = push("lab/adapter", adapter, "a")
    (snapshot / "adapter_config.json").unlink()
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(transformers.utils.hub, "hf_hub_download", download)
    assert written("lab/adapter") == written(adapter)


def test_a_gated_model_says_to_log_in(cli, monkeypatch):
    def refuse(*_, **__):
        raise huggingface_hub.errors.GatedRepoError.__new__(huggingface_hub.errors.GatedRepoError)

    monkeypatch.setattr(transformers.utils.hub, "hf_hub_download", refuse)
    assert "hf auth login" in cli("generate", "--lm", "lab/gated", "--prompt", "A", code=2).err


def test_a_runs_files_take_the_umask_and_are_synced_as_windows_allows(train, tmp_path, monkeypatch):
    real_open, real_sync, writable = os.open, os.fsync, {}

    def opened(path, flags, *args, **kwargs):
        if Path(path).is_dir() and "dir_fd" not in kwargs:
            raise PermissionError(13, "Permission denied")
        writable[descriptor := real_open(path, flags, *args, **kwargs)] = bool(flags & (os.O_RDWR | os.O_WRONLY))
        return descriptor

    def synced(descriptor):
        if not writable.pop(descriptor, True):
            raise OSError(9, "Bad file descriptor")
        real_sync(descriptor)

    monkeypatch.setattr(storage, "os", type("os", (), {**vars(os), "open": opened, "fsync": synced}))
    before = os.umask(0o027)
    try:
        train("run")
    finally:
        os.umask(before)
    files = [path for path in (tmp_path / "run").rglob("*") if path.is_file() and path.name != ".lock"]
    assert tmp_path / "run/export/weights.safetensors" in files
    assert {stat.S_IMODE(path.stat().st_mode) for path in files} == {0o640}


def test_a_resume_keeps_the_revision_of_an_adapter(cli, adapter, corpus, push, tmp_path):
    other = shutil.copytree(adapter, tmp_path / "other")
    weights = safetensors.torch.load_file(other / "adapter_model.safetensors")
    safetensors.torch.save_file({name: 2 * one for name, one in weights.items()}, other / "adapter_model.safetensors")
    first = push("lab/adapter", adapter, "a")
    given = ["train", "--config=language_model", "--config=smoke", "--model.lm=lab/adapter", "--data.source", corpus]
    given += ["--run_dir=run", "--trainer.accelerator=cpu", "--data.max_tokens=32"]
    cli(*given, "--trainer.max_steps=1")
    push("lab/adapter", other, "b")
    cli(*given, "--trainer.max_steps=2")
    assert json.loads(Path("run/results.json").read_text())["commits"]["lab/adapter"] == "a" * 40
    shutil.rmtree(first)
    assert "changed" in cli(*given, "--trainer.max_steps=3", code=2).err


@pytest.mark.parametrize("is_adapted", [False, True])
def test_a_project_that_was_moved_with_its_lm_opens(cli, models, sections, tmp_path, is_adapted):
    lm = shutil.copytree(models["gpt2"], tmp_path / "project/lm")
    if is_adapted:
        config = peft.LoraConfig(r=2, target_modules=["c_attn"], init_lora_weights=False, fan_in_fan_out=True)
        model = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(lm), config)
        lm = tiny.save(tmp_path / "project/adapter", model)
    given = {**tiny.time_control_settings({"gpt2": lm}, sections, "bridge_encoder"), "trainer.max_steps": 1}
    cli("train", *tiny.flags({**given, "run_dir": "project/runs/encoder"}))
    source = tiny.write_jsonl(tmp_path / "a.jsonl", tiny.documents(3))
    before = cli("score", "project/runs/encoder", source).out
    (tmp_path / "project").rename(tmp_path / "moved")
    assert cli("score", "moved/runs/encoder", source).out == before
    if not is_adapted:
        shutil.rmtree(tmp_path / "moved/lm")
        assert "--lm" in cli("score", "moved/runs/encoder", source, code=2).err
        assert cli("score", "moved/runs/encoder", source, "--lm", models["gpt2"]).out == before
