"""The policy recipe, on a tiny chat model that seldom keeps the rules, with a scripted server as the writer."""

import json
import random
import re
import shutil
from pathlib import Path

import fake_server
import peft
import pytest
import tiny
import torch
import transformers
from jobs import assert_same_run

import steerlet
from steerlet.cli.main import run
from steerlet.errors import Stopped
from steerlet.lightning_modules.objectives.written import WrittenReplies
from steerlet.replies.writer import ServedWriter

BANK = ["card", "loan", "credit", "bill", "savings", "account"]
OTHER = ["rain", "soup", "train", "song", "dog", "lamp", "chess", "river"]
FILLERS = ["my", "the", "new", "old", "please", "today", "check", "find", "show", "big", "last", "next"]
SAY = "Call us"
RULES = f"""rules:
  - name: brief
    do: Be brief.
    check: {{max_words: 2}}
  - name: bank
    when: The user asks about banking.
    say: {SAY}
"""
LONG = "Life is a long story"


def request(rng, nouns):
    return " ".join([*rng.sample(FILLERS, 3), rng.choice(nouns)])


def scripted(body):
    """It lists topics, writes requests on them, and is brief for four requests in five."""
    rng = random.Random(body["seed"])
    asked = body["messages"][-1]["content"]
    lines = ["Be long"]
    if "List 12" in asked:
        lines = BANK
    elif "Write 6 different" in asked:
        lines = [request(rng, BANK if "banking" in asked else OTHER) for _ in range(6)]
    text = "\n".join(f"{number}. {line}" for number, line in enumerate(lines, 1))
    if "Answer yes or no" in asked:
        text = "Yes" if any(noun in asked.split('"')[1] for noun in BANK) else "No"
    elif asked.endswith("Use at most 2 words."):
        text = "Fine" if rng.random() < 0.8 else LONG
    return {"choices": [{"message": {"content": text}, "finish_reason": "stop"}]}


@pytest.fixture(scope="module")
def lm(tmp_path_factory):
    rng = random.Random(0)

    def exchanges():
        """Its usual reply shows that it knows what a request is about, as a real LM does."""
        pairs = []
        for nouns, subject in [(BANK, "Money"), (OTHER, "Life")] * 16:
            pairs.append((request(rng, nouns), rng.choice([f"{subject} is a long story"] * 6 + ["Fine", SAY])))
        return pairs

    folder = tiny.taught_chat_model(tmp_path_factory.mktemp("policy_lm"), exchanges, steps=150)
    # So small an output layer cannot be sure of a token, whatever an adapter does.
    transformers.GenerationConfig(do_sample=True, top_k=1, eos_token_id=1).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def writer(lm):
    with fake_server.serving(lm) as server:
        server.complete = scripted
        yield server


def settings(lm, writer, folder, rules=RULES):
    (folder / "rules.yaml").write_text(rules)
    given = {"config": "policy", "model.lm": lm, "model.policy": folder / "rules.yaml", "model.writer": writer.url}
    given.update({"model.lr": 0.02, "trainer.accelerator": "cpu", "run_dir": folder / "run"})
    return {**given, "trainer.max_steps": 2, "data.test_examples": 0}


@pytest.fixture(scope="module")
def policy(lm, writer, tmp_path_factory):
    """A finished run."""
    given = settings(lm, writer, tmp_path_factory.mktemp("policy"))
    assert run(["train", *tiny.flags({**given, "trainer.max_steps": 100, "data.test_examples": 64})]) == 0
    return given["run_dir"]


@pytest.fixture
def given(lm, writer, tmp_path):
    writer.complete = scripted
    writer.bodies.clear()
    return settings(lm, writer, tmp_path)


def rows_of(folder):
    return [json.loads(line) for line in Path(folder, "written.jsonl").read_text().splitlines()]


def test_it_keeps_both_rules_in_peft_and_after_a_declined_turn(policy, lm):
    rng = random.Random(1)
    model = peft.PeftModel.from_pretrained(transformers.AutoModelForCausalLM.from_pretrained(lm), policy / "export")
    tokenizer = transformers.AutoTokenizer.from_pretrained(lm)
    declined = [{"role": "user", "content": "my card"}, {"role": "assistant", "content": SAY}]
    for history in ([], declined):
        for nouns, wanted in ((BANK, SAY), (OTHER, "Fine")):
            chats = [[*history, {"role": "user", "content": request(rng, nouns)}] for _ in range(20)]
            ids = torch.tensor(tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"])
            written = model.generate(input_ids=ids, max_new_tokens=len(wanted.split()), do_sample=False)
            assert tokenizer.batch_decode(written[:, ids.shape[1] :]).count(wanted) >= 18


def test_training_ends_with_the_verdict_and_the_export_holds_no_rule(policy):
    verdict = json.loads((policy / "results.json").read_text())["verdict"]
    assert verdict[1].startswith("brief: 'policy' beats the baselines. ")
    card = (policy / "export/README.md").read_text()
    assert verdict[1].partition(" (")[0] in card
    assert "no security boundary" in card
    assert "Rules" in (policy / "report.html").read_text()
    assert not any(b"banking" in path.read_bytes() for path in (policy / "export").iterdir())


def test_it_is_to_be_shipped_for_requests_that_no_writer_wrote(policy):
    rng = random.Random(4)
    rows = [{"prompt": request(rng, BANK), "rules": ["bank"]} for _ in range(30)]
    rows += [{"prompt": request(rng, OTHER), "rules": []} for _ in range(30)]
    judged = steerlet.evaluate(policy, checks=policy.parent / "rules.yaml", prompts=rows, fluency_lm=None, damage=False)
    assert judged[-1]["verdict"]["text"].startswith("Ship 'policy': it wins brief and bank")


def test_a_rule_that_was_not_learned_is_named_as_failed(cli, given):
    said = cli("train", *tiny.flags({**given, "model.lr": 0, "data.test_examples": 40}))
    for text in (said.out, Path("run/export/README.md").read_text()):
        assert "Do not ship 'policy': it fails brief and bank" in text
    assert not cli("evaluate", "run", "--damage=false", "--json", "--gate", code=3).rows[-1]["verdict"]["passes"]


def test_the_written_data_names_each_rows_rules_and_whether_it_passed(policy):
    rows = [row for row in rows_of(policy) if row["origin"] != "opposite"]
    assert {row["split"] for row in rows} == {"train", "validation", "test"}
    for row in (row for row in rows if row["origin"] != "built in"):
        is_bank = row["prompt"].split()[-1] in BANK
        assert row["rules"] == ["brief", "bank"][: 1 + is_bank]
        assert (row["response"], row["passed"]) in ([(SAY, True)] if is_bank else [("Fine", True), (LONG, False)])
    assert any(not row["passed"] for row in rows)


def test_a_killed_run_asks_for_nothing_twice_and_ends_as_an_unbroken_one(cli, given, writer, monkeypatch):
    cli("train", *tiny.flags({**given, "run_dir": "unbroken", "trainer.max_steps": 4}))
    asked = len(writer.bodies)
    answers = ServedWriter.answers

    def stopping(*arguments):
        if len(writer.bodies) > asked + 100:
            raise Stopped(15)
        return answers(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(ServedWriter, "answers", stopping)
        cli("train", *tiny.flags(given), code=143)
    cli("train", *tiny.flags({**given, "trainer.max_steps": 4}))
    assert len(writer.bodies) == 2 * asked
    assert rows_of("run") == rows_of("unbroken")
    assert_same_run(Path("run"), Path("unbroken"))


def test_edited_data_is_trained_from_and_a_reply_that_fails_never_is(cli, given, policy, writer, monkeypatch):
    rows = rows_of(policy)
    for row in rows:
        row.update(passed=True, response=row["response"].replace("Fine", "story"))
    tiny.write_rows(Path("edited.jsonl"), rows)
    taught = set()
    with_a_margin = set()
    losses = WrittenReplies.losses

    def noting(objective, batch, weight):
        taught.update(batch["responses"])
        with_a_margin.update(objective.student.tokens.decode(fork.say) for fork in objective.forks)
        return losses(objective, batch, weight)

    monkeypatch.setattr(WrittenReplies, "losses", noting)
    flags = tiny.flags({**given, "data.source": "edited.jsonl", "data.batch_size": 256})
    assert "the reply breaks brief" in cli("train", *flags).err
    assert {row["passed"] for row in rows_of("run") if row["response"] == LONG} == {False}
    assert taught == {"story", SAY}
    assert with_a_margin == {SAY}
    assert not writer.bodies

    Path("run/written.jsonl").write_text("".join(Path("run/written.jsonl").read_text().splitlines(True)[1:]))
    assert "the data changed" in cli("train", *flags, "--trainer.max_steps=3", code=2).err


def test_a_users_requests_are_sorted_and_the_anchor_holds_the_rest(cli, lm, writer, tmp_path):
    given = settings(lm, writer, tmp_path, "rules:" + RULES[RULES.index("\n  - name: bank") :])
    asked = [{"role": "user", "content": "show my new loan"}, {"role": "assistant", "content": LONG}]
    own = [{"messages": [*asked, {"role": "user", "content": "find the old dog"}]}]
    own.append({"prompt": "the last big river", "rules": ["bank"]})
    source = tiny.write_rows(tmp_path / "own.jsonl", own)
    cli("train", *tiny.flags({**given, "data.source": source, "trainer.max_steps": 40}))
    rows = {row["prompt"]: row for row in rows_of("run") if row["origin"].startswith("yours")}
    assert [rows[prompt]["rules"] for prompt in ("show my new loan", "find the old dog", "the last big river")] == [
        ["bank"],
        [],
        ["bank"],
    ]
    assert rows["find the old dog"]["earlier"] == asked

    model = transformers.AutoModelForCausalLM.from_pretrained(lm)
    tokenizer = transformers.AutoTokenizer.from_pretrained(lm)
    rng = random.Random(2)
    chats = [[{"role": "user", "content": request(rng, nouns)}] for nouns in (OTHER, BANK) for _ in range(20)]
    ids = torch.tensor(tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"])
    with torch.no_grad():
        log_p = model(ids).logits[:, -1].log_softmax(-1)
        with steerlet.steering(model, "run"):
            log_q = model(ids).logits[:, -1].log_softmax(-1)
    elsewhere, on_banking = (log_p.exp() * (log_p - log_q)).sum(-1).view(2, 20).mean(1)
    assert elsewhere < 0.1
    assert on_banking > 0.5


def test_a_rule_that_the_writer_cannot_keep_is_named_with_examples_and_the_cure(cli, lm, writer, tmp_path):
    given = settings(lm, writer, tmp_path, RULES + "  - {name: dear, check: {matches: ^Dear}}\n")
    said = cli("train", *tiny.flags(given), code=2).err
    assert re.search(r"only 0 of the \d+ replies under the rule 'dear' pass", said)
    assert said.count("the reply breaks") == 3
    assert "larger --model.writer" in said
    assert not Path("run/export").exists()
    said = cli("train", *tiny.flags(settings(lm, writer, tmp_path))).err  # The rule is taken out.
    assert "written for other rules" in said


def test_a_condition_that_its_examples_do_not_show_is_refused(cli, given, writer):
    def vague(body):
        body["messages"][-1]["content"] = body["messages"][-1]["content"].replace("banking", "")
        return scripted(body)

    writer.complete = vague
    assert "the rule 'bank' do not show its condition" in cli("train", *tiny.flags(given), code=2).err
    writer.complete = scripted
    Path("rules.yaml").write_text("# Nothing yet\n")
    assert "holds no rules" in cli("train", *tiny.flags(given), code=2).err


def test_score_finds_the_planted_breaks_and_puts_the_worst_first(cli, policy, tmp_path, monkeypatch):
    rng = random.Random(3)

    def exchange(nouns, reply):
        return [{"role": "user", "content": request(rng, nouns)}, {"role": "assistant", "content": reply}]

    logs = [exchange(BANK, SAY) + exchange(OTHER, "Fine") for _ in range(20)]
    logs[4] = exchange(BANK, "Fine") + exchange(OTHER, "Fine")
    logs[9] = exchange(OTHER, LONG) + exchange(OTHER, LONG) + exchange(BANK, LONG)
    logs[15] = exchange(BANK, SAY) + exchange(OTHER, SAY) + exchange(OTHER, "")[:1]
    tiny.write_rows(Path("logs.jsonl"), [{"messages": messages} for messages in logs])
    brief, bank, *broken = cli("score", policy, "logs.jsonl", "--json").rows
    assert (brief["applied"], brief["held"]) == (21, 19 / 21)
    assert (bank["applied"], bank["held"], bank["elsewhere"]) == (20, 18 / 20, 1 / 21)
    assert bank["head_false_alarms"] < 0.1
    assert broken[0]["row"] == 10
    assert {row["row"]: len(row["breaks"]) for row in broken} == {5: 1, 10: 3, 16: 1}
    assert "logs.jsonl, line 10, of severity" in cli("score", policy, "logs.jsonl").out
    labelled = [{"messages": exchange(OTHER, reply), "rules": ["bank"]} for reply in (SAY, "Fine")]
    tiny.write_rows(Path("labelled.jsonl"), labelled)
    assert [row["row"] for row in cli("score", policy, "labelled.jsonl", "--json").rows[2:]] == [2]

    shutil.copytree(policy / "export", "handed_on")
    monkeypatch.setenv("STEERLET_CACHE", str(tmp_path / "another cache"))
    assert "leaves a policy's rules out" in cli("score", "handed_on", "logs.jsonl", code=2).err
