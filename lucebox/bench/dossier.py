"""A generated document that holds many facts, and questions that each need one or two of them.

Every fact is a distractor for the other questions. One document serves them all, so a server with
a prefix cache reads it uncompressed only once.
"""

import random
from typing import NamedTuple

SAFES = ("red", "blue", "green", "black", "white", "iron", "oak", "round", "tall", "old", "spare")
SHIPS = ("Albatross", "Marigold", "Tempest", "Juniper", "Valiant", "Pelican")
PEOPLE = ("Quillon", "Ottoline", "Barnaby", "Isolde", "Fenwick", "Zelda", "Horatio", "Mirabel")
OTHERS = ("Casimir", "Perpetua", "Leopold", "Yolanda", "Ignatius", "Rosalind", "Thaddeus", "Wanda")
POSTS = ("harbour master", "chief engineer", "head cook", "night guard", "treasurer", "librarian")
# The question shares no word with its fact, but for "the" and its like.
PARAPHRASES = (
    ("Our parrot answers to {}.", "What is the bird called?", ("Zuzu", "Pippin", "Mango")),
    ("Grandmother was born in {}.", "Which city does granny come from?", ("Lisbon", "Krakow")),
    ("Dr. Amsel drives a {} truck.", "What colour is the physician's car?", ("purple", "yellow")),
    ("Our teacher plays {} on Sundays.", "Which musical instrument is mentioned?", ("violin",)),
    ("Supper tonight will be {}.", "What food is planned for dinner?", ("risotto", "goulash")),
    ("This hotel charges {} euros nightly.", "How much does a room cost?", ("85", "140", "67")),
)


class Question(NamedTuple):
    kind: str
    text: str
    answer: str


def dossier(filler: list[str], seed: int) -> tuple[str, list[Question]]:
    """The facts take the place of as much filler."""
    dice, facts, questions = random.Random(seed), list[tuple[float, str]](), list[Question]()
    numbers = map(str, dice.sample(range(10_000, 100_000), 100))

    def add(kind: str, fact: str, question: str, answer: str, depth: float | None = None) -> None:
        facts.append((dice.random() if depth is None else depth, fact))
        questions.append(Question(kind, question, answer))

    for index, safe in enumerate(dice.sample(SAFES, len(SAFES))):
        code, subject = next(numbers), f"code of the {safe} safe"
        depth = index / (len(SAFES) - 1)
        add("needles", f"The {subject} is {code}.", f"What is the {subject}?", code, depth)
    for ship in SHIPS:  # longer than a chunk, and the answer lies a sentence away from the name
        number = next(numbers)
        fact = (
            f"The ship {ship} came in late one evening, after many weeks of bad weather, with torn "
            f"sails and a tired crew. Her registration number is {number}."
        )
        question = f"What is the registration number of the ship {ship}?"
        add("needles across chunks", fact, question, number)
    for fact, question, answers in PARAPHRASES:
        add("no shared wording", fact.format(answer := dice.choice(answers)), question, answer)

    people = dice.sample(PEOPLE + OTHERS, len(PEOPLE + OTHERS))
    lockers = {name: next(numbers)[:3] for name in people}
    facts += [(dice.random(), f"{name} uses locker {n}.") for name, n in lockers.items()]
    for post, name in zip(POSTS, people, strict=False):
        question = f"Who is the {post}, and which locker does that person use?"
        add("two hops", f"The {post} is {name}.", question, lockers[name])

    size = sum(len(fact) for _, fact in facts) * len(filler) // len(" ".join(filler))
    lines = filler[size:]
    for depth, fact in sorted(facts, reverse=True):
        lines.insert(int(depth * max(0, len(filler) - size)), fact)
    return " ".join(lines), questions
