"""Rules that CUDA's libraries set, as far as a CPU can show that they are kept."""

import json
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import families
import pytest
import replayed
import tiny
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file, save_file
from test_batching import at_once, family
from transformers.quantizers import quantizer_mxfp4

import steerlet
from steerlet.generation.loop import decode
from steerlet.lm import attention, graphs
from steerlet.lm.forward import Forward
from steerlet.models.settings import Sampling


@pytest.fixture
def attention_calls(monkeypatch):
    """Each call of SDPA: its mask, and whether it could have taken cuDNN's kernel."""
    calls = []
    attend = F.scaled_dot_product_attention

    def noted(query, key, value, attn_mask=None, *arguments, **options):
        calls.append(SimpleNamespace(mask=attn_mask, may_take_cudnn=torch.backends.cuda.cudnn_sdp_enabled()))
        return attend(query, key, value, attn_mask, *arguments, **options)

    monkeypatch.setattr(F, "scaled_dot_product_attention", noted)
    return calls


@pytest.mark.parametrize("work", ["generate", "score", "train"])
def test_attention_never_takes_cudnn_and_the_callers_own_still_may(work, models, trained, train, attention_calls):
    if work == "generate":
        steerlet.generate("The mayor", lm=models["llama"], max_new_tokens=2)
    elif work == "score":
        steerlet.score(trained, tiny.documents(1))
    else:
        train("run", {"trainer.max_steps": 1, "samples.prompts": 0})
    assert {call.may_take_cudnn for call in attention_calls} == {False}
    assert torch.backends.cuda.cudnn_sdp_enabled()


def test_the_masks_of_requests_that_share_a_pass_start_at_aligned_addresses(models, monkeypatch):
    lm = family(models, "mistral")  # Its sliding window needs a mask at every step.
    lm.model.bfloat16()  # As on a GPU
    masks = []
    fused = attention._fused

    def noted(query, part, bias, scale):
        masks.append(bias)
        return fused(query, part, bias, scale)

    monkeypatch.setattr(attention, "_fused", noted)
    batches = [steerlet.Batch(lm, [list(range(1, length))], [[(0,)]], 3) for length in (16, 13)]
    at_once(lm, [lambda batch=batch: decode(batch, Sampling()) for batch in batches])
    assert len(masks) == 2 * len(lm.forward.layers)  # One call for each step and layer
    assert {mask[page].data_ptr() % 16 for mask in masks for page in range(2)} == {0}


class Runtime:
    """What `torch.cuda` is to graphs. As cuBLAS does, a stream takes its workspace when it first computes."""

    def __init__(self):
        self.current = self.default = replayed.Stream()
        self.is_capturing = False
        self.captured_on = set()
        self.workspace_is_in_pool = {}
        runtime = self

        class Graph(replayed.Graph):
            def capture_begin(self, *arguments, **options):
                runtime.is_capturing = True
                runtime.captured_on.add(runtime.current)
                super().capture_begin(*arguments, **options)

            def capture_end(self):
                super().capture_end()
                runtime.is_capturing = False

        self.CUDAGraph = Graph
        self.Stream = replayed.Stream

    def current_stream(self, device):
        return self.current

    @contextmanager
    def stream(self, stream):
        self.current = stream
        yield
        self.current = self.default

    def compute(self):
        self.workspace_is_in_pool.setdefault(self.current, self.is_capturing)


def test_the_workspace_that_graphs_use_is_taken_from_their_pool(models, monkeypatch):
    lm = family(models, "llama")
    wanted = steerlet.generate("A", lm=lm, max_new_tokens=5)
    runtime = Runtime()
    read = Forward._read
    monkeypatch.setattr(Forward, "_read", lambda *arguments: runtime.compute() or read(*arguments))
    monkeypatch.setattr(torch, "get_device_module", lambda _: runtime)
    monkeypatch.setattr(graphs, "has_graphs", lambda _: True)
    monkeypatch.setattr(graphs, "_thread", graphs._Thread())
    assert steerlet.generate("A", lm=lm, max_new_tokens=5) == wanted
    assert [runtime.workspace_is_in_pool[stream] for stream in runtime.captured_on] == [True]


def write_mxfp4(folder, tokenizer):
    """A tiny gpt-oss, with its experts packed as the real ones are."""
    model = families.build("gpt_oss", len(tokenizer))
    model.config.intermediate_size = 32  # A block holds 32 values.
    tiny.save(folder, transformers.AutoModelForCausalLM.from_config(model.config), tokenizer)
    tensors = load_file(folder / "model.safetensors")
    for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = tensors.pop(name).shape
        tensors[f"{name}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.full((experts, outputs, inputs // 32), 123, dtype=torch.uint8)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads(Path(folder, "config.json").read_text())
    config["quantization_config"] = {"quant_method": "mxfp4"}
    Path(folder, "config.json").write_text(json.dumps(config))
    return folder


def test_an_mxfp4_model_takes_no_kernel_from_the_hub_and_has_gradients(models, tmp_path, monkeypatch):
    folder = write_mxfp4(tmp_path, transformers.AutoTokenizer.from_pretrained(models["gpt2"]))
    for check in ("is_triton_available", "is_kernels_available"):  # As on a machine with a GPU
        monkeypatch.setattr(quantizer_mxfp4, check, lambda *_: True)
    lm = steerlet.load_lm(folder, device="cpu")
    assert {parameter.dtype for parameter in lm.model.parameters()} == {torch.float32}
    states = torch.randn(1, 3, 32, requires_grad=True)
    lm.model.model.layers[0].mlp(states)[0].sum().backward()
    assert states.grad.abs().sum() > 0
