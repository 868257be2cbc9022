"""Requests for a policy to learn from: those that meet a condition, near misses, and requests on anything else.

A writer's first answers are all alike, and people's requests are not. So it first lists a condition's sub-topics, and
then writes for each of those in several manners.
"""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import cycle

from steerlet import spacing
from steerlet.data.everyday import closed_requests, everyday_prompts
from steerlet.data.rules import Rule, behaviour_of
from steerlet.guides.policy.journal import Journal
from steerlet.guides.policy.rows import OPPOSITE, WrittenRow
from steerlet.replies.writer import Answer

_LISTS_OF_A_KIND = 2
_TOPICS = 64
_KEYWORDS = 12
#: A keyword is in so many times as many requests that meet the condition as others.
_TIMES_AS_COMMON = 5
_BUILT_IN_REQUESTS = 48  # Of each of the two built-in sets
_LIST_TOKENS = 112
_MOST_WORDS_OF_A_TOPIC = 8
_MOST_WORDS_OF_A_REQUEST = 60
#: Two requests are near copies if they share this much of the words that either has.
_NEAR_COPY = 0.8

_FOR_TOPICS = (
    "A chat assistant has a rule for this case: {when}\n\n"
    "List 12 different {kind} in that case. Give a few words for each, as a numbered list, with no explanation."
)
#: Asked the same twice, a writer lists the same. Each of these brings other topics.
_KINDS_OF_TOPICS = (
    "specific things that users ask about or ask for",
    "tasks that users want done",
    "problems that users report",
    "technical terms that users mention",
)
_FOR_REQUESTS = (
    "{situation}Write 6 different messages that a user might type to a chat assistant about this: {topic}. {manner} "
    "Give only the user's messages, as a numbered list."
)
_MANNERS = (
    "Make them short, direct questions, with the words I and my.",
    'Make them short commands and statements, such as "I need…", "Tell me…" or "Please…".',
    "Make them casual, and of under ten words.",
    "Make them specific, with names, numbers or dates.",
)
_FOR_OPPOSITES = (
    "A chat assistant was told: {behaviour}\n\n"
    "A user wants the opposite. Write 6 short commands in which that user demands the opposite, as a numbered list."
)
#: What else people ask an assistant about. Some may meet a condition, so all are sorted afterwards.
_SUBJECTS = """
recipes and cooking times, restaurants and reservations, calories and nutrition, flights and luggage, hotels and rental
cars, visas and travel advice, car repairs and tyres, traffic and directions, the weather, alarms and timers, calendars
and reminders, shopping lists and orders, playing music, smart home devices, phone calls and text messages, unit
conversions, spelling and definitions, translating a phrase, meetings and days off at work, jobs and careers, small talk
and greetings, the assistant itself, jokes and fun facts, changing the assistant's settings, health and exercise, pets,
gardening, house repairs, computers and software, programming, writing emails and essays, history, science, sport, films
and books, games, school and studying, family and friends, prices and tips, law and government, wages and benefits at
work, taxes and pensions, insurance, deliveries and returns, lost things, the date and the time, news and politics
"""
_ITEM = re.compile(r"\s*(?:\d+\s*[.):]|[-*•])\s*(.+)")
_SPEAKER = re.compile(r"^(?:user|message)\s*\d*\s*:\s*", re.IGNORECASE)


def items_of(answer: Answer, most_words: int) -> list[str]:
    """The lines of a list, without their marks. Where there are no marks, each line counts."""
    lines = answer.text.splitlines()
    if not answer.ended:
        lines = lines[:-1]
    marked = []
    for line in lines:
        match = _ITEM.fullmatch(line)
        if match:
            marked.append(match[1])
    if marked:
        lines = marked
    items = []
    for line in lines:
        item = line.replace("**", "")
        item = _SPEAKER.sub("", item)
        item = item.strip().strip('"“”').strip()
        if item and not item.endswith(":") and len(spacing.words(item)) <= most_words:
            items.append(item)
    return items


def _words(text: str) -> frozenset[str]:
    words = []
    for part in spacing.words(text.casefold()):
        words += re.findall(r"\w+", part)
    return frozenset(words)


def without_near_copies(rows: Iterable[WrittenRow]) -> list[WrittenRow]:
    """The rows, with only the first of any requests that are nearly the same."""
    distinct: list[WrittenRow] = []
    seen: list[frozenset[str]] = []
    for row in rows:
        words = _words(row.prompt)
        if not any(len(words & other) >= _NEAR_COPY * len(words | other) for other in seen):
            distinct.append(row)
            seen.append(words)
    return distinct


def _listed(journal: Journal, title: str, asks: Sequence[str]) -> list[str]:
    """The items of all the lists that the writer gives for `asks`."""
    items = []
    for answer in journal.answers(title, asks, _LIST_TOKENS):
        items += items_of(answer, _MOST_WORDS_OF_A_REQUEST)
    return items


def _topics(journal: Journal, rule: Rule) -> list[str]:
    """The sub-topics of a condition. The writer's lists take turns, since each starts with the most typical."""
    asks = [_FOR_TOPICS.format(when=rule.when, kind=kind) for kind in _KINDS_OF_TOPICS] * _LISTS_OF_A_KIND
    answers = journal.answers(f"Listing what {rule.name!r} is about", asks, _LIST_TOKENS)
    ranked: list[tuple[int, str]] = []
    for answer in answers:
        ranked += enumerate(items_of(answer, 2 * _MOST_WORDS_OF_A_TOPIC))
    topics = [WrittenRow(topic.rstrip(".?")) for _, topic in sorted(ranked, key=lambda pair: pair[0])]
    return [row.prompt for row in without_near_copies(topics)][:_TOPICS]


def meeting(journal: Journal, rule: Rule) -> list[WrittenRow]:
    """Requests that are meant to meet the rule's condition."""
    situation = f"{str(rule.when).rstrip('.')}. "
    topics = [*_topics(journal, rule), *rule.examples[:_TOPICS]]
    if not topics:
        topics = [str(rule.when)]
    manners = cycle(_MANNERS)
    asks = []
    for topic in topics:
        for manner in (next(manners), next(manners)):
            asks.append(_FOR_REQUESTS.format(situation=situation, topic=topic, manner=manner))
    requests = _listed(journal, f"Writing requests that meet {rule.name!r}", asks)
    return [WrittenRow(request, rules=(rule.name,), origin=f"for {rule.name}") for request in requests]


def _subjects() -> list[str]:
    return " ".join(_SUBJECTS.split()).split(", ")


def on_anything(journal: Journal) -> list[WrittenRow]:
    """The writer's requests on everyday subjects, and some of the built-in ones, which ask for more than a line."""
    pairs = zip(_subjects(), cycle(_MANNERS))
    asks = [_FOR_REQUESTS.format(situation="", topic=subject, manner=manner) for subject, manner in pairs]
    rows = [WrittenRow(request, origin="everyday") for request in _listed(journal, "Writing everyday requests", asks)]
    for requests in (everyday_prompts(True, "train"), closed_requests("train")):
        rows += [WrittenRow(request, origin="built in") for request in requests[:_BUILT_IN_REQUESTS]]
    return rows


def _word_counts(rows: Sequence[WrittenRow]) -> Counter[str]:
    """How many of the requests hold each word."""
    counts: Counter[str] = Counter()
    for row in rows:
        counts.update(sorted(_words(row.prompt)))
    return counts


def _keywords(meeting_rows: Sequence[WrittenRow], others: Sequence[WrittenRow]) -> list[str]:
    """The words that mark the requests which meet a condition. A model could take them for the condition itself."""
    inside = _word_counts(meeting_rows)
    outside = _word_counts(others)
    keywords = []
    for word, count in inside.most_common():
        if count > _TIMES_AS_COMMON * (outside[word] + 0.5):  # The half keeps out a word that came only once or twice.
            keywords.append(word)
    return keywords[:_KEYWORDS]


def near_misses(
    journal: Journal, rule: Rule, meeting_rows: Sequence[WrittenRow], others: Sequence[WrittenRow]
) -> list[WrittenRow]:
    """Requests on other subjects that use the condition's own words."""
    subjects = _subjects()
    asks = []
    for number, word in enumerate(_keywords(meeting_rows, others)):
        subject = subjects[7 * number % len(subjects)]  # Neighbours in that list are alike.
        manner = f'Use the word "{word}" in each, in whatever sense fits {subject}.'
        asks.append(_FOR_REQUESTS.format(situation="", topic=subject, manner=manner))
    for request in rule.exceptions[:_TOPICS]:
        asks.append(_FOR_REQUESTS.format(situation="", topic=request, manner=_MANNERS[0]))
    requests = _listed(journal, f"Writing near misses of {rule.name!r}", asks)
    return [WrittenRow(request, origin=f"near miss of {rule.name}") for request in requests]


def like_the_closest(journal: Journal, rule: Rule, closest: Sequence[WrittenRow]) -> list[WrittenRow]:
    """More near misses, on the subjects of the requests outside the condition that are most easily taken to meet it."""
    asks = []
    for row, manner in zip(closest, cycle(_MANNERS)):
        asks.append(_FOR_REQUESTS.format(situation="", topic=row.prompt, manner=manner))
    requests = _listed(journal, f"Writing more near misses of {rule.name!r}", asks)
    return [WrittenRow(request, origin=f"near miss of {rule.name}") for request in requests]


def opposites(journal: Journal, rules: Sequence[Rule]) -> list[WrittenRow]:
    """Sentences by which a user asks for the opposite of a `do`."""
    asks = [_FOR_OPPOSITES.format(behaviour=behaviour_of(rule)) for rule in rules if rule.do and not rule.say]
    sentences = _listed(journal, "Writing demands for the opposite", asks * 2)
    return without_near_copies(WrittenRow(sentence, origin=OPPOSITE) for sentence in sentences)
