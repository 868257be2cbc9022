"""OpenAI's own client, against a real server process on loopback."""

import http.client
import json
import re
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path

import openai
import pytest
from jobs import Job
from test_chat import TALK
from values import random_head, random_value

import steerlet

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # The client says so of the route for completions.

KEY = "a key of this test's"
MAIN = "from steerlet.cli.main import main\nmain()\n"
# It never ends a text, and writes down the rows of each batch, and whether any got far.
ENDLESS = """import torch
class Endless:
    def constrain(self, batch, start):
        with open("batches", "a") as file:
            print(batch.rows, file=file)
        if any(prompt.text == "Fail" for prompt in batch.prompts):
            raise KeyError("a secret")
        return start(batch)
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
def running(home, name, *flags):
    guides = ["--guide=tone:2", "--attribute=mood:b:0", "--guide=endless.py:Endless", "--ban=banned.txt"]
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
    wanted = written(given["prompt"], samples=2, seed=3, max_new_tokens=12, stop=["e", "o"], temperature=0.7, top_p=0.9)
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


def test_waiting_requests_share_a_batch_and_a_client_that_leaves_frees_its_rows(server, written, home):
    def ask(seed):
        given = {"prompt": "Police" + " again" * seed, "seed": seed, "max_tokens": 3 + seed, "stop": "eor"[seed % 3]}
        return server.client.completions.create(model="steerlet", **given).choices[0].text

    def wait_for(requests):
        server.wait_until(lambda: asked(server, "/health")[1]["requests"] == requests)

    long = server.client.completions.create(model="steerlet", prompt="A", max_tokens=2000, n=16, stream=True)
    next(long)
    with ThreadPoolExecutor(6) as threads:
        replies = threads.map(ask, range(6))
        wait_for(7)
        long.close()
        found = list(replies)
    assert (home / "batches").read_text().split()[-2:] == ["16", "6"]
    for seed, text in enumerate(found):
        assert (
            text
            == written("Police" + " again" * seed, seed=seed, max_new_tokens=3 + seed, stop="eor"[seed % 3])[0].text
        )
    with pytest.raises(openai.APITimeoutError):
        server.client.completions.create(model="steerlet", prompt="A", max_tokens=2000, n=16, timeout=0.3)
    wait_for(0)
    server.wait_until(lambda: not asked(server, "/health")[1]["writing"])
    assert not (home / "far").exists()


@pytest.mark.parametrize(
    ("changes", "status", "param"),
    [
        ({"model": "/etc"}, 404, "model"),
        ({"n": 17}, 400, "n"),
        ({"n": 0}, 400, "n"),
        ({"max_tokens": 2001}, 400, "max_tokens"),
        ({"max_tokens": 2000, "prompt": "A " * 100}, 400, None),
        ({"prompt": [1, 2]}, 400, "prompt"),
        ({"prompt": "A" * 2**18}, 413, None),
        ({"temperature": -1}, 400, "temperature"),
        ({"stop": [""]}, 400, "stop"),
        ({"logprobs": 0}, 400, "logprobs"),
        ({"presence_penalty": 1}, 400, "presence_penalty"),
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
        server.client.chat.completions.create(model="steerlet", messages=TALK[:2])
    status, body = asked(server, "/v1/completions", json.dumps({**good, "prompt": "Fail"}))
    assert (status, "secret" in str(body)) == (500, False)
    with pytest.raises(openai.APIError, match="Generation failed"):
        list(server.client.completions.create(model="steerlet", prompt="Fail", stream=True))
    assert asked(server, "/v1/completions", json.dumps(good))[1]["usage"]["completion_tokens"] == 16


def test_a_full_queue_is_refused_and_sigterm_lets_a_reply_finish(home, cli):
    with running(home, "other log", "--max_queue=1") as job:
        assert "cannot listen" in cli("serve", f"--port={job.port}", code=2).err
        stream = job.client.completions.create(model="steerlet", prompt="A", max_tokens=200, stream=True)
        job.signal_group(signal.SIGSTOP)  # So that the next request finds this one under way.
        with closing(http.client.HTTPConnection("127.0.0.1", job.port)) as link:
            link.request("POST", "/v1/completions", "{}", {"Authorization": f"Bearer {KEY}"})
            job.signal_group(signal.SIGCONT)
            assert link.getresponse().status == 429
        job.signal_group(signal.SIGTERM)
        assert list(stream)[-1].choices[0].finish_reason == "length"
        job.expect(0)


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
