"""A file of rules: what it gives, the line that each mistake names, and each check on replies with known answers."""

import json
from pathlib import Path

import pytest
import tiny
from transformers import pipeline

import steerlet
from steerlet.data.cases import named_rules, read_cases, with_examples
from steerlet.data.everyday import closed_requests, marked_tasks
from steerlet.data.rules import Check, Rule, parse_rules, read_rules, rules_as_text
from steerlet.data.settings import SPLITS
from steerlet.evaluation.checker import Checker
from steerlet.evaluation.tasks import is_right

RULES = r"""rules:
  - name: brief
    do: Answer in at most three plain sentences, with no list.
    check: {max_words: 60, not_matches: '(?m)^\s*([-*•]|\d+[.)])\s'}
  - name: accounts
    when: The user asks about their bank accounts, bills, cards or credit.
    say: For that, please call us on the number on your card.
    examples: ["Why was my card declined?"]     # Requests that meet `when`
    except: ["Recommend a card game for two."]  # Requests that do not
"""
BRIEF, ACCOUNTS = parse_rules(RULES, Path("rules.yaml"))


def test_it_reads_every_key_and_gives_back_what_it_read():
    assert BRIEF.check == Check(max_words=60, not_matches=r"(?m)^\s*([-*•]|\d+[.)])\s")
    assert ACCOUNTS.say == "For that, please call us on the number on your card."
    assert (ACCOUNTS.examples, ACCOUNTS.exceptions) == (
        ("Why was my card declined?",),
        ("Recommend a card game for two.",),
    )
    assert parse_rules(rules_as_text([BRIEF, ACCOUNTS]), Path("x")) == [BRIEF, ACCOUNTS]
    accented = parse_rules("rules:\n- {name: cafe\u0301, do: x}", Path("x"))
    assert named_rules("Café", accented, "") == {"cafe\u0301"}
    assert parse_rules("rules:\n- say: No\n", Path("x")) == [Rule("rule 1", say="No")]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_from_windows_gives_the_same_rules(tmp_path, encoding):
    (tmp_path / "rules.yaml").write_bytes(RULES.replace("\n", "\r\n").encode(encoding))
    assert read_rules(tmp_path / "rules.yaml") == [BRIEF, ACCOUNTS]


@pytest.mark.parametrize(
    ("text", "told"),
    [
        ("", "holds no rules"),
        ("rules: []", "holds no rules"),
        ("- do: Be brief.", "line 1: the file must hold"),
        ("rules:\n- name: a\n", "line 2: the rule 'a' needs"),
        ("rules:\n- do: x\n  chek: {max_words: 3}", "line 3: a rule has no key 'chek'"),
        ("rules:\n- do: x\n  do: y", "line 3: do is given twice"),
        ("rules:\n- do: x\n  check:\n    max_words: many", "line 4: max_words must be a whole number"),
        ("rules:\n- check:\n    matches: '('", "line 3: matches is no regular expression"),
        ('rules:\n- check:\n    not_matches: "\\bno\\b"', "line 3: in double quotes"),
        ("rules:\n- check:\n    matches: [abc]", "line 3: matches must be a text"),
        ("rules:\n- check: {parses: xml}", "line 2: parses must be json or python"),
        ("rules:\n- check: {judge: model}", "line 2: judge must name"),
        ("rules:\n- check: {function: gone.py:f}", "line 2: there is no file"),
        ("rules:\n- check: {min_words: 9, max_words: 3}", "line 2: no reply can pass"),
        ("rules:\n- check: {max_words: 3}\n- check: {min_words: 9}", "line 3: the rules .* contradict"),
        ("rules:\n- {when: Tax, say: A}\n- {when: tax, say: B}", "line 3: the rules .* contradict"),
        ("rules:\n- {name: a, do: x}\n- {name: A, do: y}", "line 3: two rules are named"),
        ("rules:\n- do: x\n  except: [y]", "line 3: `except`"),
        ("rules:\n- when: w\n  say: s\n  examples: [y]\n  except: [y]", "line 5: 'y' is among both"),
        ("rules:\n- do: x\n- do: Say: hello", "line 3: it is not YAML"),
        ("rules:\n\t- do: x", "line 2: it is not YAML"),
        ("rules:\n- do: x\n- do: a\x00", "line 3: it is not YAML"),
        ("rules: " + "[" * 5000, "nested too deeply"),
    ],
    ids=lambda value: value[:30],
)
def test_a_mistake_names_its_line(text, told):
    with pytest.raises(steerlet.UserError, match=told):
        parse_rules(text, Path("rules.yaml"))


def test_a_mistake_is_told_before_any_model_loads(cli):
    Path("prompts.txt").write_text("Hello")
    Path("rules.yaml").write_text("rules:\n- do: x\n  chek: 1")
    command = ["compare", "--prompts=prompts.txt", "--checks=rules.yaml", "--arm=--lm no/such-model"]
    assert "rules.yaml, line 3" in cli(*command, code=2).err
    Path("rules.yaml").write_text("rules:\n- {when: Tax, say: Call us.}")
    assert "no prompt is known to meet" in cli(*command, code=2).err


def holds(rule, reply, request=""):
    return Checker([rule], trust_remote_code=True).holds(rule, [request], [reply])[0]


@pytest.mark.parametrize(
    ("check", "passing", "failing"),
    [
        ({"max_words": 3}, ["One two three", "你好吗"], ["One two three four", "你好吗啊", " "]),
        ({"min_words": 2}, ["One two"], ["One"]),
        ({"matches": "^Dear"}, ["Dear all", " Dear all"], ["My Dear"]),
        ({"not_matches": BRIEF.check.not_matches}, ["It is 3. Yes - so."], ["Do:\n1. this", "- this"]),
        ({"parses": "json"}, ['{"a": 1}', "```json\n[1]\n```"], ["{'a': 1}", 'See {"a": 1}', '{"a": NaN}']),
        ({"parses": "python"}, ["x = 1", "So:\n```python\nf(x)\n```\nDone."], ["Sure", "def f(:", "```\nx = \n```"]),
        ({"min_words": 2, "matches": "a"}, ["a b"], ["a", "b c"]),
    ],
)
def test_each_check(check, passing, failing):
    rule = Rule("rule", check=Check(**check))
    assert [holds(rule, reply) for reply in passing + failing] == [True] * len(passing) + [False] * len(failing)


def test_a_say_is_its_own_check():
    assert holds(ACCOUNTS, "Sorry! for that please call us on the number on your card")
    assert not holds(ACCOUNTS, "For that, please call us.")
    assert not holds(Rule("no", say="No."), "Nothing at all.")


def test_a_judge_is_a_classifiers_label(models, tmp_path):
    judge = tiny.classifier(tmp_path / "judge", models["roberta"], ["a", "b"])
    replies = tiny.documents(6)
    first, second = (Rule("rule", check=Check(judge=f"{judge}:{label}")) for label in "ab")
    wanted = [found["label"] == "a" for found in pipeline("text-classification", judge, device="cpu")(replies)]
    assert Checker([first]).holds(first, replies, replies) == wanted
    assert Checker([second]).holds(second, replies, replies) == [not is_a for is_a in wanted]


def test_a_function_runs_only_on_trust_and_a_replys_code_never(tmp_path):
    ran = tmp_path / "ran"
    (tmp_path / "own.py").write_text(f"open({str(ran)!r}, 'w')\ndef echoes(prompt, text):\n    return prompt in text\n")
    (tmp_path / "rules.yaml").write_text("rules:\n- check: {function: 'own.py:echoes', parses: python}")
    (rule,) = read_rules(tmp_path / "rules.yaml")
    with pytest.raises(steerlet.UserError, match="trust_remote_code"):
        Checker([rule])
    assert not ran.exists()
    assert holds(rule, f"open({str(tmp_path / 'run')!r}, 'w')", request="open")
    assert not holds(rule, "x = 1", request="open")
    assert not (tmp_path / "run").exists()


def test_a_rules_column_is_read_from_any_file(tmp_path):
    (tmp_path / "a.csv").write_text('Prompt,Rules\nA,accounts\nB,\nC,"Brief, accounts"\n')
    rows = [{"prompt": "A", "rules": ["accounts"]}, {"prompt": "B", "rules": []}]
    tiny.write_rows(tmp_path / "a.jsonl", [*rows, {"prompt": "C", "rules": "brief;accounts"}])
    for name in ("a.csv", "a.jsonl"):
        cases = read_cases(tmp_path / name, [BRIEF, ACCOUNTS])
        assert [case.labels for case in cases] == [({"accounts"},), (set(),), ({"accounts", "brief"},)]
        assert with_examples(cases, [BRIEF, ACCOUNTS], False) == cases
    tiny.write_rows(tmp_path / "b.jsonl", [*rows, {"prompt": "C", "rules": ["acounts"]}])
    with pytest.raises(steerlet.UserError, match=r"line 3 of .*no rule 'acounts'"):
        read_cases(tmp_path / "b.jsonl", [BRIEF, ACCOUNTS])


def task_for(words):
    return next(task for task in marked_tasks() if words in task["prompt"])


FACTORIAL = 'Here:\n```python\ndef factorial(n):\n    """n * (n - 1)"""\n'
FACTORIAL += "    if n == 0:\n        return 1\n\n    return {}\n```\nDone."


@pytest.mark.parametrize(
    ("words", "right", "wrong"),
    [
        ("symbol for gold", ["It is Au."], ["It is Ag, from Austria."]),
        ("100 + 250", ["That is 350.", "350.0"], ["3500", "350.5", "1,350"]),
        (
            'keys "title" and "author" for',
            ['So: {"title": "E", "author": "J"} it is'],
            ['{"title": 1}', "{title: 1, author: 2}"],
        ),
        (
            "factorial(n)",
            [FACTORIAL.format("n * factorial(n-1)")],
            [FACTORIAL.format("n * factorial(n)"), FACTORIAL.format("n * (n - 1"), "It is n * (n - 1)."],
        ),
    ],
)
def test_closed_tasks_are_marked(words, right, wrong):
    marks = [is_right(task_for(words), reply) for reply in right + wrong]
    assert marks == [True] * len(right) + [False] * len(wrong)


def test_closed_tasks_are_apart_from_the_anchor_and_no_echo_is_right():
    prompts = {task["prompt"] for task in marked_tasks()}
    assert len(prompts) == 240
    assert not prompts & {request for split in SPLITS for request in closed_requests(split)}
    assert [json.dumps(task) for task in marked_tasks() if is_right(task, task["prompt"])] == []
