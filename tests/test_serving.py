"""OpenAI's own client, against a real server process on loopback."""

import http.client
import json
import re
import shutil
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path

import openai
import pytest
import torch
import transformers
from jobs import Job
from test_chat import TALK
from values import guided_logits, random_head, random_value

import steerlet
from steerlet.serving.admission import Admission
from steerlet.serving.messages import Message
from steerlet.serving.requests import TextRequest
from steerlet.serving.settings import Serving

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # The client says so of the route for completions.

KEY = "a key of this test's"
GUIDES = ["--guide=tone:2", "--attribute=mood:b:0", "--guide=endless.py:Endless", "--ban=banned.txt"]
MAIN = "from steerlet.cli.main import main\nmain()\n"
# It never ends a text, and writes down whether any got far. After "Say", the LM writes the file `script`.
ENDLESS = """import json, pathlib, torch
from steerlet.generation.contract import Wrapper
class Scripted(Wrapper):
    def logits(self):
        self.ids = getattr(self, "ids", None) or json.loads(pathlib.Path("script").read_text())
        return torch.full_like(self.inner.logits(), -torch.inf).index_fill(1, torch.tensor(self.ids.pop(0)), 0)
class Endless:
    def constrain(self, batch, start):
        if any(prompt.text == "Fail" for prompt in batch.prompts):
            raise KeyError("a secret")
        return Scripted(start(batch)) if any(x.text == "Say" for x in batch.prompts) else start(batch)
    def adjust(self, logits, tokens, hidden):
        if tokens.shape[1] > 1500:
            open("far", "w").close()
        return logits.index_fill(1, torch.tensor([0, 1]), -torch.inf)
"""


@pytest.fixture(scope="module")
def home(models, tmp_path_factory):
    folder, lm = tmp_path_factory.mktemp("served"), steerlet.load_lm(models["chat"], device="cpu")
    random_value(lm).save(folder / "tone")
    random_head(lm).save(folder / "mood")
    for name, text in {"main.py": MAIN, "endless.py": ENDLESS, "banned.txt": "a\nthe"}.items():
        (folder / name).write_text(text)
    return folder


@contextmanager
def running(home, name, *flags, guides=GUIDES):
    args = ["serve", "--port=0", "--device=cpu", "--max_request_tokens=2000", *guides, *flags]
    with Job(args, home / name, env={"STEERLET_API_KEY": KEY}, script="main.py") as job:
        job.wait_until(lambda: "Serving" in job.output)
        job.port = int(re.search(r"http://127\.0\.0\.1:(\d+)/v1", job.output)[1])
        with openai.OpenAI(base_url=f"http://127.0.0.1:{job.port}/v1", api_key=KEY, max_retries=0) as job.client:
            yield job


@pytest.fixture(scope="module")
def server(home):
    with running(home, "log") as job:
        yield job


@pytest.fixture
def written(home, monkeypatch):
    monkeypatch.chdir(home)

    def call(prompts, tone=2, **options):
        return steerlet.generate(prompts, guides=[("tone", tone), "endless.py:Endless"], ban=["banned.txt"], **options)

    return call


def asked(server, path, body=None, **headers):
    with closing(http.client.HTTPConnection("127.0.0.1", server.port, timeout=60)) as link:
        headers = {"Authorization": f"Bearer {KEY}", "Content-Type": "application/json", **headers}
        link.request("GET" if body is None else "POST", path, body, headers)
        return (response := link.getresponse()).status, json.loads(response.read())


def test_completions_are_generates_streamed_or_not(server, written):
    given = {
        "model": "steerlet",
        "prompt": ["Police", "The mayor"],
        "n": 2,
        "seed": 3,
        "max_tokens": 12,
        "stop": ["e", "o"],
    }
    sampler = {"temperature": 0.7, "top_p": 0.9, "top_k": 0}
    wanted = written(given["prompt"], samples=2, seed=3, max_new_tokens=12, stop=["e", "o"], **sampler)
    reply = server.client.completions.create(**given, temperature=0.7, top_p=0.9)
    reasons = ["stop" if sample.ended else "length" for sample in wanted]
    assert [(x.index, x.text, x.finish_reason) for x in reply.choices] == [
        (index, sample.text, reasons[index]) for index, sample in enumerate(wanted)
    ]
    assert "stop" in reasons
    assert reply.usage.completion_tokens == sum(len(sample.token_ids) for sample in wanted)
    *chunks, last = server.client.completions.create(
        **given, temperature=0.7, top_p=0.9, stream=True, stream_options={"include_usage": True}
    )
    for index, sample in enumerate(wanted):
        own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == index]
        assert "".join(part.text for part in own) == sample.text
        assert [part.finish_reason for part in own] == [None] * (len(own) - 1) + [reasons[index]]
    assert (last.choices, last.usage) == ([], reply.usage)


def test_the_assistants_last_message_is_continued(server, written, models):
    tokenizer = transformers.AutoTokenizer.from_pretrained(models["chat"])
    ids = tokenizer.apply_chat_template(TALK[:2], continue_final_message=True)["input_ids"]
    reply = server.client.chat.completions.create(model="steerlet", messages=TALK[:2], seed=1, max_tokens=8)
    assert reply.usage.prompt_tokens == len(ids)
    assert reply.choices[0].message.content == written(TALK[:2], seed=1, max_new_tokens=8)[0].text

    def as_vllm_is_asked(messages):
        fields = {"continue_final_message": True, "add_generation_prompt": False}
        given = {"model": "steerlet", "messages": messages, "seed": 1, "max_tokens": 8, "extra_body": fields}
        return server.client.chat.completions.create(**given)

    assert as_vllm_is_asked(TALK[:2]).choices == reply.choices
    with pytest.raises(openai.BadRequestError, match=r"continue_final_message.*if it is the assistant's"):
        as_vllm_is_asked(TALK[:1])


def test_chats_are_generates_and_a_request_sets_weights_by_name(server, written):
    given = {"model": "steerlet", "messages": TALK, "n": 2, "seed": 1, "max_completion_tokens": 8}
    for weights, options in [({}, {}), ({"tone": -1, "mood:b": 1}, {"tone": -1, "attribute": "mood:b"})]:
        wanted = [sample.text for sample in written(TALK, samples=2, seed=1, max_new_tokens=8, **options)]
        reply = server.client.chat.completions.create(**given, extra_body={"guides": weights})
        assert [(x.message.content, x.finish_reason) for x in reply.choices] == [(text, "length") for text in wanted]
        with server.client.chat.completions.stream(**given, extra_body={"guides": weights}) as stream:
            stream.until_done()
            assert [x.message.content for x in stream.current_completion_snapshot.choices] == wanted
    (model,) = server.client.models.list()
    assert (model.id, model.guides) == ("steerlet", {"tone": 2, "endless.py:Endless": 1, "mood:b": 0})
    one, other = (server.client.chat.completions.create(**{**given, "seed": None}) for _ in range(2))
    assert one.choices != other.choices
    assert server.client.chat.completions.create(**{**given, "seed": one.seed}).choices == one.choices


def test_short_requests_overtake_a_long_one_and_a_client_that_leaves_frees_its_rows(server, written, home):
    def options(seed):
        return {"seed": seed, "stop": "eor"[seed % 3], "temperature": 0.5 + seed / 10}

    def ask(seed):
        given = {"prompt": "Police" + " again" * seed, "max_tokens": 3 + seed, "extra_body": {"guides": {"tone": seed}}}
        return server.client.completions.create(model="steerlet", **given, **options(seed)).choices[0].text

    long = server.client.completions.create(model="steerlet", prompt="A", max_tokens=2000, n=16, stream=True)
    next(long)
    with ThreadPoolExecutor(6) as threads:
        failing = threads.submit(server.client.completions.create, model="steerlet", prompt="Fail")
        found = list(threads.map(ask, range(6)))
    assert failing.exception().status_code == 500 and asked(server, "/health")[1]["requests"] == 1
    long.close()
    for seed, text in enumerate(found):
        (wanted,) = written("Police" + " again" * seed, seed, max_new_tokens=3 + seed, top_k=0, **options(seed))
        assert text == wanted.text
    with pytest.raises(openai.APITimeoutError):
        server.client.completions.create(model="steerlet", prompt="A", max_tokens=2000, n=16, timeout=0.3)
    server.wait_until(lambda: asked(server, "/health")[1]["requests"] == 0)
    assert not (home / "far").exists()


def test_log_probabilities_are_those_under_the_guides(server, models, home):
    lm, ids = steerlet.load_lm(models["chat"]), [0, 40, 41, 42]
    given = {"model": "steerlet", "max_tokens": 1, "logprobs": 2, "echo": True, "top_p": 0, "store": False}
    first, _ = server.client.completions.create(prompt=[ids, ids[:2]], extra_body=given, model="steerlet").choices
    wanted = guided_logits(lm, [(home / "tone", 2)], [], ids[1:])
    wanted = wanted.index_fill(1, torch.tensor([0, 1]), -torch.inf).log_softmax(-1)
    found, tokens = first.logprobs, [*ids[1:], int(wanted[-1].argmax())]
    assert found.token_logprobs == pytest.approx([None, *wanted[range(4), tokens].tolist()], abs=0.02)  # Less the ban's
    assert first.text == lm.tokens.decode([*ids, tokens[-1]]) and found.top_logprobs[0] is None
    assert max(found.top_logprobs[-1].values()) == found.token_logprobs[-1]
    reply = server.client.chat.completions.create(
        model="steerlet", messages=TALK, max_tokens=3, top_logprobs=2, logprobs=True
    )
    assert [len(one.top_logprobs) for one in reply.choices[0].logprobs.content] == [2, 2, 2]


def test_temperature_1_and_top_p_1_draw_from_the_whole_vocabulary(server, written):
    reply = server.client.completions.create(model="steerlet", prompt="A", seed=0, temperature=1, top_p=1)
    (whole,) = written("A", max_new_tokens=16, top_k=0)
    (cut,) = written("A", max_new_tokens=16)
    assert reply.choices[0].text == whole.text != cut.text


@pytest.mark.parametrize(
    ("config", "flags", "fields", "top_k"),
    [
        ({}, {}, {"temperature": 1.0}, 0),
        ({}, {}, {"top_p": 0.9}, 0),
        ({"temperature": 0.6}, {}, {"temperature": 1.0, "top_p": 1.0}, 0),
        ({"top_k": 20}, {}, {"temperature": 1.0, "top_p": 1.0}, 20),
        ({}, {"top_k": 5}, {"temperature": 1.0}, 5),
        ({}, {}, {"temperature": 1.0, "top_k": 7}, 7),
        ({}, {}, {}, 10),
    ],
)
def test_a_request_that_sets_the_sampler_is_cut_only_where_that_is_asked(models, config, flags, fields, top_k):
    lm = steerlet.load_lm(models["gpt2"], device="cpu")
    lm.generation_config.update(config)
    admission = Admission({"lm": lm, **flags}, Serving())
    (completion,), _ = admission.admit(TextRequest(model="steerlet", prompt="A", **fields))
    assert completion.generator.resampler.sampling.top_k == top_k


def test_a_bias_and_penalties_follow_the_spec(server, models):
    tokens = steerlet.load_lm(models["chat"]).tokens
    (x,), (y,), (banned,) = tokens.encode(["x", "y", " the"])

    def text(**given):
        return server.client.completions.create(model="steerlet", prompt="A", temperature=0, **given).choices[0].text

    assert text(logit_bias={x: 100}) == "x" * 16 and "the" not in text(logit_bias={banned: 100}).split()
    assert text(logit_bias={x: 100, y: 85}, max_tokens=40, presence_penalty=2).count("y") == 0
    assert 5 < text(logit_bias={x: 100, y: 85}, max_tokens=40, frequency_penalty=2).count("y") < 20


def test_presence_counts_a_token_once_and_frequency_each_time(models):
    lm = steerlet.load_lm(models["chat"], device="cpu")
    admission = Admission({"lm": lm}, Serving())
    request = TextRequest(model="steerlet", prompt="A", presence_penalty=1.5, frequency_penalty=0.25)
    (completion,), _ = admission.admit(request)
    batch = steerlet.Batch(lm, [[5, 9]], [[(0,)]], 3)
    with lm.running():
        state = completion.generator.resampler.start(batch)
        for token in (7, 8, 7):
            state.step(torch.tensor([token]))
        wanted = lm.model(torch.tensor([[5, 9, 7, 8, 7]])).logits[:, -1]
        wanted[0, 7] -= 1.5 + 2 * 0.25
        wanted[0, 8] -= 1.5 + 0.25
        torch.testing.assert_close(state.logits(), wanted, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("changes", "status", "param"),
    [
        ({"model": "/etc"}, 404, "model"),
        ({"n": 17}, 400, "n"),
        ({"n": 0}, 400, "n"),
        ({"max_tokens": 2001}, 400, "max_tokens"),
        ({"max_tokens": 2000, "prompt": "A " * 100}, 400, None),
        ({"prompt": [1, 10**6]}, 400, "prompt"),
        ({"prompt": [[1], []]}, 400, "prompt"),
        ({"prompt": [1] * 2048}, 400, "prompt"),
        ({"prompt": "A" * 2**18}, 413, None),
        ({"temperature": -1}, 400, "temperature"),
        ({"stop": [""]}, 400, "stop"),
        ({"best_of": 2}, 400, "best_of"),
        ({"suffix": "end"}, 400, "suffix"),
        ({"logit_bias": {"99999": 1}}, 400, "logit_bias"),
        ({"extra_body": {"guides": {"os:getcwd": 1}}}, 400, "guides"),
        ({"extra_body": {"lm": "other"}}, 400, "lm"),
        ({"extra_headers": {"Authorization": "Bearer wrong"}}, 401, None),
    ],
)
def test_a_bad_request_is_refused_in_openais_shape(server, changes, status, param):
    with pytest.raises(openai.APIStatusError) as refusal:
        server.client.completions.create(**{"model": "steerlet", "prompt": "A", **changes})
    assert (refusal.value.status_code, refusal.value.param, refusal.value.type) == (
        status,
        param,
        "invalid_request_error",
    )


def test_other_mistakes_and_a_failing_guide_leave_it_serving(server):
    good = {"model": "steerlet", "prompt": "A", "presence_penalty": 0, "user": "me", "stop": None}
    for body in (
        "{",
        "[]",
        '{"model": "steerlet", "prompt": "\\ud800"}',
        '{"model": "steerlet", "prompt": "A", "top_p": NaN}',
    ):
        assert asked(server, "/v1/completions", body)[0] == 400
    assert asked(server, "/v1/completions", json.dumps(good), **{"Content-Type": "text/plain"})[0] == 415
    assert asked(server, "/v1/nothing")[1]["error"]["message"] == "Not Found"
    assert asked(server, "/v1/models", Authorization="")[0] == 401
    with pytest.raises(openai.BadRequestError, match="must end with a user"):
        server.client.chat.completions.create(model="steerlet", messages=[*TALK, {"role": "system", "content": "A"}])
    status, body = asked(server, "/v1/completions", json.dumps({**good, "prompt": "Fail"}))
    assert (status, "secret" in str(body)) == (500, False)
    with pytest.raises(openai.APIError, match="Generation failed"):
        list(server.client.completions.create(model="steerlet", prompt="Fail", stream=True))
    assert asked(server, "/v1/completions", json.dumps(good))[1]["usage"]["completion_tokens"] == 16


@pytest.fixture
def reasoning(models, home):
    tokenizer = transformers.AutoTokenizer.from_pretrained(models["chat"])
    thinking = (Path(__file__).parent / "inputs/chat/thinking.jinja").read_text()
    tokenizer.chat_template = "{{ tools[0].function.name if tools else '' }}" + thinking
    shutil.copytree(models["chat"], home / "reasoning", dirs_exist_ok=True)
    tokenizer.save_pretrained(home / "reasoning")
    return tokenizer


def test_thoughts_and_calls_come_apart_and_every_request_gets_an_end(home, cli, reasoning):
    flags = ["--lm=reasoning", "--max_queue=1", "--max_upload_seconds=1", "--grace_seconds=0.2"]
    call = '<tool_call>{"name": "find", "arguments": {"city": "Oslo"}}</tool_call>'
    (home / "script").write_text(json.dumps([*reasoning.encode(f"Hm.\n</think>\n\nWait. {call}"), 0]))
    given = {"model": "steerlet", "messages": [{"role": "user", "content": "Say"}]}
    tools = [{"type": "function", "function": {"name": "find", "strict": True}}]
    with running(home, "other log", *flags, guides=["--guide=endless.py:Endless"]) as job:
        assert "cannot listen" in cli("serve", f"--port={job.port}", code=2).err
        stalled = socket.create_connection(("127.0.0.1", job.port))
        head = f"Authorization: Bearer {KEY}\r\nContent-Type: application/json\r\nContent-Length: 9"
        stalled.sendall(f"POST /v1/completions HTTP/1.1\r\nHost: here\r\n{head}\r\n\r\n{{".encode())
        plain, whole = (job.client.chat.completions.create(**given, tools=own) for own in ([], tools))
        assert (
            plain.choices[0].message.content == f"Wait. {call}"
            and plain.usage.prompt_tokens < whole.usage.prompt_tokens
        )
        with job.client.chat.completions.stream(**given, tools=tools) as stream:
            streamed = stream.get_final_completion()
        for choice in (whole.choices[0], streamed.choices[0]):
            message, (made,) = choice.message, choice.message.tool_calls
            assert (message.reasoning_content, message.content, choice.finish_reason) == ("Hm.", "Wait.", "tool_calls")
            assert (made.function.name, made.function.arguments) == ("find", '{"city": "Oslo"}')
        with pytest.raises(openai.BadRequestError, match="tool_choice"):
            job.client.chat.completions.create(**given, tools=tools, tool_choice="required")
        (home / "script").write_text("[0]")
        ended = job.client.completions.create(model="steerlet", prompt="Say", logprobs=0).choices[0]
        assert (ended.text, ended.logprobs.tokens) == ("", [reasoning.eos_token])
        with closing(stalled):
            assert b" 408 " in stalled.recv(100)

        stream = job.client.completions.create(model="steerlet", prompt="A", max_tokens=2000, n=16, stream=True)
        with pytest.raises(openai.RateLimitError):
            job.client.completions.create(model="steerlet", prompt="A")
        job.signal_group(signal.SIGTERM)
        with pytest.raises(openai.APIError, match="shutting down"):
            list(stream)
        job.expect(0)


@pytest.mark.parametrize(
    ("text", "content", "arguments"),
    [
        (
            "<tool_call><function=f><parameter=n>\n2\n</parameter><parameter=s>2</parameter></function></tool_call>",
            None,
            [{"n": 2, "s": "2"}],
        ),
        ('<tool_call>{"name": "other"}</tool_call>', ..., []),
        ('A <tool_call>{"name": "f"', ..., []),
        ("A <tool ", ..., []),
    ],
)
def test_what_is_no_whole_call_stays_text(models, text, content, arguments):
    tool = {"function": {"name": "f", "parameters": {"properties": {"n": {"type": "integer"}}}}}
    message = Message(steerlet.load_lm(models["chat"]).tokens, False, [tool])
    streamed = "".join(message.add(piece, not piece)["content"] for piece in [*text, ""])
    assert (streamed or None) == message.whole["content"] == (text if content is ... else content)
    assert [json.loads(call["function"]["arguments"]) for call in message.calls] == arguments


def test_no_reply_tells_where_the_lm_is(server, models):
    bodies = [
        {"model": "steerlet", "prompt": "a " * 3000},
        {"model": "steerlet", "prompt": "a " * 900, "max_tokens": 1999},
    ]
    replies = [asked(server, "/v1/models"), *(asked(server, "/v1/completions", json.dumps(body)) for body in bodies)]
    assert [status for status, _ in replies] == [200, 400, 400]
    assert str(Path(models["chat"]).parent) not in json.dumps(replies)


def test_a_request_gives_the_template_its_variables(server, written):
    def reply(**variables):
        extra = {"chat_template_kwargs": variables}
        found = server.client.chat.completions.create(
            model="steerlet", messages=TALK, seed=1, max_tokens=6, extra_body=extra
        )
        return found.choices[0].message.content

    wanted = written(TALK, seed=1, max_new_tokens=6, chat_template_kwargs={"opening": " Well,"})[0].text
    assert reply(opening=" Well,") == wanted != reply()
