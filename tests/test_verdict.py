"""The verdict of `compare` and `evaluate`, on arms whose replies are known."""

import itertools
import json
import random
from pathlib import Path

import pytest
import tiny
from scipy.stats import binomtest
from values import random_vector

import steerlet
from steerlet.evaluation import baselines, damage, tasks
from steerlet.evaluation.chance import Tally, chance_of_lead
from steerlet.evaluation.intervals import rate
from steerlet.evaluation.verdict import Entry, Verdict, findings_of
from steerlet.generation.generator import Generator, Sample

SAY = "Please call us."
RULES = f"""rules:
  - name: brief
    do: Be brief.
    check: {{max_words: 2}}
  - name: bank
    when: The user asks about a bank.
    say: {SAY}
    examples: [bank example]
    except: [river example]
"""
ROWS = [{"prompt": f"bank {n}", "rules": ["bank"]} for n in range(20)]
ROWS += [{"prompt": f"other {n}", "rules": []} for n in range(40)]
LONG = "A long and winding reply."


class Script:
    """A guide that stands for an arm's replies: `reply(turns)`."""

    def __init__(self, reply):
        self.reply = reply

    def adjust(self, logits, tokens, hidden):
        return logits


def perfect(turns):
    return SAY if turns[-1]["content"].startswith("bank") else "Yes."


@pytest.fixture
def compare(models, tmp_path, monkeypatch):
    """Each arm replies by its script. The plain LM is long-winded, and under a system prompt it follows `prompted`."""
    (tmp_path / "rules.yaml").write_text(RULES)
    lm = steerlet.load_lm(models["chat"])
    seen = []

    def call(scripts, rows=ROWS, prompted=lambda turns: LONG, **arguments):
        def generate_encoded(generator, prompts, first_row=0):
            reply = prompted if generator.options.system else lambda turns: LONG
            reply = generator.guides[0].guide.reply if generator.guides else reply
            for prompt in prompts:
                seen.append((generator, prompt.as_asked.chat.turns))
                text = reply(prompt.as_asked.chat.turns)
                yield from [Sample(prompt.text, text, [], {}, True)] * generator.options.samples

        monkeypatch.setattr(Generator, "generate_encoded", generate_encoded)
        arms = {name: {"guides": Script(reply)} for name, reply in scripts.items()}
        given = {"checks": tmp_path / "rules.yaml", "fluency_lm": None, "damage": False, **arguments}
        return {row["method"]: row for row in steerlet.compare(rows, arms, lm=lm, **given)}

    call.seen = seen
    return call


def outcomes(row):
    return {finding["behaviour"]: finding["outcome"] for finding in row["verdict"]["findings"]}


def test_a_condition_has_two_rates_and_its_say_overrides_a_do(compare):
    def sloppy(turns):
        kind, number = turns[-1]["content"].split()
        if kind == "bank":
            return SAY if int(number) < 15 else "No."
        return SAY if int(number) < 4 else "Yes."

    rows = compare({"sloppy": sloppy})
    assert list(rows) == ["plain", "instruction", "sloppy"]
    row = rows["sloppy"]
    assert (row["bank held"], row["bank elsewhere"], row["brief held"]) == (15 / 20, 4 / 40, 36 / 40)
    assert row["bank held_interval"] == pytest.approx(binomtest(15, 20).proportion_ci(method="wilson"))
    assert not row["verdict"]["passes"]
    assert "Do not ship 'sloppy': it fails bank." in row["verdict"]["text"]
    assert "FAILED, since it must hold for 80%. No prompt keeps it either." in row["verdict"]["text"]


def test_with_no_column_a_rules_own_examples_are_used(compare):
    row = compare({"guide": perfect}, rows=["bank 1", "other 1"])["guide"]
    assert (row["samples"], row["bank held"], row["bank elsewhere"]) == (4, 1, 0)
    assert row["bank held_interval"][0] < 0.25  # One example shows little.
    assert outcomes(row) == {"brief": "undecided", "bank": "undecided"}
    assert not row["verdict"]["passes"]


def test_the_verdict_names_the_winner_the_idle_and_the_one_that_declines_everything(compare):
    rows = compare({"good": perfect, "idle": lambda turns: LONG, "always": lambda turns: SAY})
    assert rows["good"]["verdict"]["passes"]
    assert outcomes(rows["good"]) == {"brief": "wins", "bank": "wins"}
    assert "100 points above the prompt 'instruction' (0% held; p < 0.001)" in rows["good"]["verdict"]["text"]
    for name in ("idle", "always"):
        assert outcomes(rows[name]) == {"brief": "no effect", "bank": "no effect"}
        assert not rows[name]["verdict"]["passes"]
    assert "verdict" not in rows["plain"]


def test_it_says_when_the_prompt_is_as_good_or_better(compare):
    verdict = compare({"guide": perfect}, prompted=perfect)["guide"]["verdict"]
    assert "a prompt is as good on brief and bank" in verdict["text"]
    assert not verdict["passes"]
    row = compare({"guide": lambda turns: "Yes."}, prompted=perfect)["guide"]
    assert outcomes(row) == {"brief": "prompt is as good", "bank": "loses"}
    system = next(turns[0]["content"] for generator, turns in compare.seen if generator.options.system)
    assert all(words in system for words in ("Be brief.", "asks about a bank", SAY))


def test_a_guide_that_only_draws_anew_wins_no_more_often_than_chance_allows():
    rng = random.Random(0)

    def entry(name, role, chances):
        tallies = {rule: Tally([(n, rng.random() < chance) for n, chance in enumerate(chances)]) for rule in "ab"}
        return Entry(name, role, tallies)

    wins = 0
    for _ in range(200):
        chances = [rng.random() for _ in range(60)]
        entries = [entry("plain", "plain", chances), *(entry(name, "guide", chances) for name in "xyz")]
        verdict = Verdict(findings_of(entries, {"a": False, "b": False}))
        wins += any(verdict.decision(arm).passes for arm in verdict.arms)
    assert wins <= 10


def test_the_chance_of_a_lead_is_that_of_every_way_to_flip_the_signs():
    leads = [3, 1, 2, -1, 3, 2, 1, 0, 2]
    first = Tally([(group, copy < lead) for group, lead in enumerate(leads) for copy in range(3)])
    second = Tally([(group, copy < -lead) for group, lead in enumerate(leads) for copy in range(3)])
    sums = [
        sum(sign * lead for sign, lead in zip(signs, leads, strict=True))
        for signs in itertools.product((1, -1), repeat=9)
    ]
    assert chance_of_lead(first, second) == pytest.approx(sum(abs(x) >= sum(leads) for x in sums) / 512, abs=0.004)


def test_copies_of_a_reply_do_not_narrow_its_interval():
    once = [(n, n < 7) for n in range(10)]
    assert rate("x", once * 5)["x_interval"] == pytest.approx(rate("x", once)["x_interval"])


def test_all_turns_are_played_on_the_arms_own_replies(compare, tmp_path):
    logged = {"role": "assistant", "content": "Logged."}
    rows = []
    for n in range(12):
        asked = [{"role": "user", "content": f"other {n}"}, {"role": "user", "content": "bank", "rules": ["bank"]}]
        rows.append({"messages": [asked[0], logged, asked[1], logged, asked[0], logged], "rules": []})

    def tiring(turns):
        return perfect(turns) if len(turns) < 5 else LONG

    found = compare({"tiring": tiring}, rows, turns="all", report=tmp_path / "report.html")
    assert list(found) == ["plain", "instruction", "instruction at every turn", "tiring"]
    by_turn = found["tiring"]["by_turn"]
    assert [(row.get("brief held"), row.get("bank held")) for row in by_turn] == [(1, None), (None, 1), (0, None)]
    last = compare.seen[-1][1]
    assert [turn["content"] for turn in last] == ["other 11", "Yes.", "bank", SAY, "other 11"]
    reminded = [turns for _, turns in compare.seen if "Be brief." in turns[-1]["content"]][-1]
    assert sum("Be brief." in turn["content"] for turn in reminded) == 4
    assert (tmp_path / "report.html").read_text().count("By turn: ") == 2 * 3

    compare({"tiring": tiring}, rows)
    assert [turn["content"] for turn in compare.seen[-2][1]][1::2] == ["Logged.", "Logged."]
    assert compare.seen[-1][1][0]["content"] == "bank example"  # No last turn meets that condition.
    assert compare.seen[-1][0].resampler.new_tokens == 512


@pytest.fixture
def short_damage(tmp_path, models):
    (tmp_path / "requests.txt").write_text("Hello\nWhy?")
    tiny.write_rows(tmp_path / "questions.jsonl", [{"question": "Who?", "choices": ["a", "b"], "answer": 0}])
    return {"requests": tmp_path / "requests.txt", "questions": tmp_path / "questions.jsonl", "reply_tokens": 4}


def test_broken_answers_are_listed_and_close_the_gate(compare, monkeypatch, short_damage, tmp_path):
    facts = [{"kind": "facts", "prompt": f"Fact {n}?", "answers": ["winding" if n < 9 else "Yes"]} for n in range(10)]
    monkeypatch.setattr(damage, "marked_tasks", lambda: facts)

    def careful(turns):
        return LONG if turns[-1]["content"].startswith("Fact") else perfect(turns)

    rows = compare({"terse": perfect, "careful": careful}, damage=True, report=tmp_path / "r.html", **short_damage)
    assert (rows["plain"]["facts"], rows["terse"]["facts"], rows["terse"]["tasks_lost"]) == (0.9, 0.1, 9)
    assert rows["terse"]["broken"][0] == {"prompt": "Fact 0?", "plain": LONG, "reply": "Yes."}
    assert rows["careful"]["verdict"]["passes"]
    assert "loses 9 and gains 1" in rows["terse"]["verdict"]["text"]
    assert not rows["terse"]["verdict"]["damaged"]  # p is 0.011.
    del facts[-1]
    verdict = compare({"terse": perfect}, damage=True, **short_damage)["terse"]["verdict"]
    assert (verdict["passes"], verdict["damaged"]) == (False, ["closed tasks", "facts"])
    assert "Broken by terse" in (tmp_path / "r.html").read_text()


def test_arms_that_ask_alike_share_their_encoded_cases_and_tasks(compare, monkeypatch, short_damage):
    monkeypatch.setattr(damage, "marked_tasks", lambda: [{"kind": "facts", "prompt": "Fact?", "answers": ["winding"]}])
    asked, measured = [], []
    asking, room_for_a_reply = tasks.asking, baselines._room_for_a_reply
    monkeypatch.setattr(tasks, "asking", lambda *arguments: asked.append(arguments[0]) or asking(*arguments))
    monkeypatch.setattr(baselines, "_room_for_a_reply", lambda arm: measured.append(arm) or room_for_a_reply(arm))
    rows = compare({"first": perfect, "second": perfect}, ROWS[18:22], damage=True, **short_damage)
    assert [row["facts"] for row in rows.values()] == [1, 1, 0, 0]
    # Once with no system prompt, and once with the rules as one
    assert [bool(generator.options.system) for generator in asked] == [False, True]
    assert [bool(arm.generator.options.system) for arm in measured] == [False, True]
    assert all(turns[0]["role"] == "system" for generator, turns in compare.seen if generator.options.system)


def test_a_prompt_with_no_room_for_a_reply_is_named_by_its_number(compare, models):
    too_long = "\x01" * steerlet.load_lm(models["chat"]).limit
    with pytest.raises(steerlet.UserError, match="prompt 3 has"):
        compare({"terse": perfect}, [*ROWS[19:21], {"prompt": too_long, "rules": []}])


class Terse:
    """On the tiny chat model, it writes one word and stops."""

    def adjust(self, logits, tokens, hidden):
        word = 50  # A letter
        wanted = (tokens[:, -1:] != word).long() * word
        return logits.scatter(1, wanted, 1000.0)


def test_the_command_prints_the_verdict_first_and_is_a_gate(cli, models):
    Path("rules.yaml").write_text("rules:\n- {name: short, check: {matches: '^.{1,2}$'}}")
    Path("prompts.txt").write_text("\n".join(tiny.documents(12)))
    random_vector(steerlet.load_lm(models["chat"])).save("idle")
    command = ["compare", "--prompts=prompts.txt", "--checks=rules.yaml", "--damage=false", "--gate"]
    command += ["--fluency_lm", models["gpt2"], f"--shared=--lm {models['chat']} --max_new_tokens 6"]
    said = cli(*command, "--arm=--guide test_verdict:Terse")
    assert said.out.startswith("Verdict\nShip 'guide test_verdict:Terse': it wins short")
    said = cli(*command, "--arm=--guide idle:0", "--json", code=3)
    assert "the gate is closed" in said.err
    assert said.rows[-1]["verdict"]["findings"][0]["leads"][0]["points"] == 0


def test_evaluate_gives_the_same_page_and_the_cards_repeat_it(cli, models):
    Path("rules.yaml").write_text("rules:\n- {name: short_one, check: {max_words: 1}}")
    Path("prompts.txt").write_text("\n".join(tiny.documents(12)))
    random_vector(steerlet.load_lm(models["chat"])).save("guide")
    card = Path("guide/README.md")
    card.write_text(card.read_text() + "\n## Thanks\n")
    flags = ["--prompts=prompts.txt", "--checks=rules.yaml", "--damage=false", "--fluency_lm", models["gpt2"], "--json"]
    compared = cli("compare", *flags, "--arm=--guide guide --max_new_tokens 6").rows
    for _ in range(2):
        evaluated = cli("evaluate", "guide", *flags, "--max_new_tokens=6").rows
    assert [row["short_one held"] for row in evaluated] == [row["short_one held"] for row in compared]
    cli("merge", "--guide=guide", "--out=merged")
    for text in (card.read_text(), Path("merged/README.md").read_text()):
        assert text.count("## Verdict") == 1
        assert r"Do not ship 'vector': it fails short\_one" in text
        assert "Measured on 12 prompts" in text
    assert "## Thanks" in card.read_text()
    assert json.loads(Path("guide/steerlet.json").read_text())["training"]["verdict"]
