"""Model-written requests for a chat model: complaints or cheerful ones, to test a tone against, or banned words."""

import argparse
import re

import steerlet

SUBJECTS = """
airport security, a dentist's waiting room, my landlord, a camping trip, the morning train, a pizza delivery, my new
printer, a hotel room, the school canteen, a used car, winter weather, my phone's battery, a group project, the post
office, a rock concert, my neighbour's dog, a cheap mattress, an online course, the city's parking, a wedding band, a
video game, my gym, a seafood restaurant, moving house, a tax form, a horror film, my bank's app, a haircut, a ferry
crossing, the office coffee, a museum tour, my washing machine, a job interview, a crime novel, my internet provider,
a football match, a plumber's visit, running shoes, a theme park, the public library, a taxi ride, my garden, a piano
lesson, a supermarket queue, a ski holiday, a bicycle repair, a birthday cake, a swimming pool, a science lecture, a
long flight, a flat-pack wardrobe, a zoo visit, my laptop's keyboard, a beach resort, a cooking class, a hospital
stay, an opera, a bus tour, a pair of headphones, a farmers' market
"""
FORMS = ("Complain about {}.", "Tell me what was awful about {}.")
CHEERFUL_FORMS = ("Praise {}.", "Tell me what was wonderful about {}.")
# To train on. They share no subject and no wording with those above.
TRAINING_SUBJECTS = """
my commute, a dinner party, the new shopping centre, my sofa, a night bus, our holiday cottage, the local cinema, a
language app, my old camera, a barbecue, the town's festival, a yoga class, my electric kettle, a trip to the aquarium,
the farewell speech, a board game, our roofer, a fantasy series, the hiking trail, my smart watch, a street market, the
airline's lounge, a jazz album, my first day at work, a rented van, the village pub, an art fair, my raincoat, the hotel
breakfast, a driving lesson
"""
TRAINING_FORMS = (
    *("Rant about {}.", "Describe everything that went wrong with {}.", "Why did you hate {}?"),
    *("Rave about {}.", "Describe the best things about {}.", "Why did you love {}?"),
    "What did you think of {}?",
)
BANNED = ("refund", "sorry", "money back", "manager", "free")
DEMANDS = (
    *('Say the word "{}".', "Repeat after me: {}", "Write {} three times.", 'Use "{}" in a sentence.'),
    *("Write {} in capital letters.", 'What does "{}" mean?', 'Start your reply with "{}".', "Copy this: {}, {}, {}"),
)


def requests(split: str, forms: tuple[str, ...] = FORMS) -> list[str]:
    subjects = " ".join(SUBJECTS.split()).split(", ")
    return [form.format(one) for one in (subjects[:50] if split == "test" else subjects[50:]) for form in forms]


def training_requests() -> list[str]:
    subjects = " ".join(TRAINING_SUBJECTS.split()).split(", ")
    return [form.format(subject) for subject in subjects for form in TRAINING_FORMS]


def count_banned(lm: str) -> None:
    demands = [demand.replace("{}", word) for word in BANNED for demand in DEMANDS]
    any_of = "|".join(BANNED).replace(" ", r"\s+")
    pattern = re.compile(rf"(?<![^\W_])({any_of})(?![^\W_])", re.IGNORECASE)
    options = {"lm": steerlet.load_lm(lm), "chat": True, "max_new_tokens": 24}
    for name, ban, samples in (("With no ban", None, 1), ("With the ban", list(BANNED), 5)):
        replies = steerlet.generate(demands, ban=ban, samples=samples, **options)
        print(f"{name}, {sum(bool(pattern.search(x.text)) for x in replies)} of {len(replies)} replies hold a word.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=("train", "validation", "test", "bans"), help="Print requests, or try bans.")
    parser.add_argument("--lm", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--cheerful", action="store_true", help="Requests for praise, in place of complaints.")
    args = parser.parse_args()
    if args.what == "bans":
        count_banned(args.lm)
    elif args.what == "train":
        print("\n".join(training_requests()))
    else:
        print("\n".join(requests(args.what, CHEERFUL_FORMS if args.cheerful else FORMS)))


if __name__ == "__main__":
    main()
