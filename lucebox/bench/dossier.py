"""Generates a document that holds many facts, and questions that each need one or two of them.

Every fact is a distractor for the other questions. One document serves them all, so a server with
a prefix cache reads it uncompressed only once.
"""

import random
from enum import StrEnum
from typing import NamedTuple

SAFES = ("red", "blue", "green", "black", "white", "iron", "oak", "round", "tall", "old", "spare")
SHIPS = ("Albatross", "Marigold", "Tempest", "Juniper", "Valiant", "Pelican")
PEOPLE = (
    "Quillon",
    "Ottoline",
    "Barnaby",
    "Isolde",
    "Fenwick",
    "Zelda",
    "Horatio",
    "Mirabel",
    "Casimir",
    "Perpetua",
    "Leopold",
    "Yolanda",
    "Ignatius",
    "Rosalind",
    "Thaddeus",
    "Wanda",
)
POSTS = ("harbour master", "chief engineer", "head cook", "night guard", "treasurer", "librarian")
# Each is a fact, a question that shares only words such as "the" with it, and possible answers.
PARAPHRASES = (
    ("Our parrot answers to {}.", "What is the bird called?", ("Zuzu", "Pippin", "Mango")),
    ("Grandmother was born in {}.", "Which city does granny come from?", ("Lisbon", "Krakow")),
    ("Dr. Amsel drives a {} truck.", "What colour is the physician's car?", ("purple", "yellow")),
    ("Our teacher plays {} on Sundays.", "Which musical instrument is mentioned?", ("violin",)),
    ("Supper tonight will be {}.", "What food is planned for dinner?", ("risotto", "goulash")),
    ("This hotel charges {} euros nightly.", "How much does a room cost?", ("85", "140", "67")),
)

FIVE_DIGIT_NUMBERS = range(10_000, 100_000)
NUMBER_COUNT = 100  # This is more than the facts need.
LOCKER_DIGITS = 3


class QuestionKind(StrEnum):
    """The values name the metrics in a report."""

    NEEDLE = "needles"
    SPLIT_NEEDLE = "needles across chunks"
    PARAPHRASE = "no shared wording"
    TWO_HOPS = "two hops"


class Question(NamedTuple):
    kind: QuestionKind
    text: str
    answer: str


class Dossier(NamedTuple):
    text: str
    questions: list[Question]

    def prompt_for(self, question: Question) -> str:
        return f"{self.text}\n\n{question.text}"


def make_dossier(filler: list[str], seed: int) -> Dossier:
    """Returns a document that is about as long as the filler: facts replace some of it."""
    builder = _DossierBuilder(seed)
    builder.add_needles()
    builder.add_split_needles()
    builder.add_paraphrases()
    builder.add_two_hops()
    return builder.build(filler)


class _Fact(NamedTuple):
    depth: float  # This is 0 at the document's start, and 1 at its end.
    text: str


class _DossierBuilder:
    def __init__(self, seed: int) -> None:
        self._rng = random.Random(seed)
        self._numbers = map(str, self._rng.sample(FIVE_DIGIT_NUMBERS, NUMBER_COUNT))
        self._facts: list[_Fact] = []
        self._questions: list[Question] = []

    def add_needles(self) -> None:
        """Adds short facts at evenly spaced depths."""
        for index, safe in enumerate(self._rng.sample(SAFES, len(SAFES))):
            code = next(self._numbers)
            depth = index / (len(SAFES) - 1)
            self._facts.append(_Fact(depth, f"The code of the {safe} safe is {code}."))
            question = f"What is the code of the {safe} safe?"
            self._questions.append(Question(QuestionKind.NEEDLE, question, code))

    def add_split_needles(self) -> None:
        """Adds facts that are longer than a chunk, with the answer a sentence after the name."""
        for ship in SHIPS:
            number = next(self._numbers)
            self._add_at_random_depth(
                f"The ship {ship} came in late one evening, after many weeks of bad weather, "
                f"with torn sails and a tired crew. Her registration number is {number}."
            )
            question = f"What is the registration number of the ship {ship}?"
            self._questions.append(Question(QuestionKind.SPLIT_NEEDLE, question, number))

    def add_paraphrases(self) -> None:
        for fact, question, answers in PARAPHRASES:
            answer = self._rng.choice(answers)
            self._add_at_random_depth(fact.format(answer))
            self._questions.append(Question(QuestionKind.PARAPHRASE, question, answer))

    def add_two_hops(self) -> None:
        """Gives everyone a locker and a few people a post. A question names only the post."""
        people = self._rng.sample(PEOPLE, len(PEOPLE))
        lockers = {name: next(self._numbers)[:LOCKER_DIGITS] for name in people}
        for name, locker in lockers.items():
            self._add_at_random_depth(f"{name} uses locker {locker}.")
        for post, name in zip(POSTS, people, strict=False):
            self._add_at_random_depth(f"The {post} is {name}.")
            question = f"Who is the {post}, and which locker does that person use?"
            self._questions.append(Question(QuestionKind.TWO_HOPS, question, lockers[name]))

    def build(self, filler: list[str]) -> Dossier:
        fact_characters = sum(len(fact.text) for fact in self._facts)
        replaced_sentences = fact_characters * len(filler) // len(" ".join(filler))
        sentences = filler[replaced_sentences:]
        filler_count = len(sentences)
        # The deepest fact goes in first, so that no insertion moves the place of the next.
        for fact in sorted(self._facts, reverse=True):
            sentences.insert(int(fact.depth * filler_count), fact.text)
        return Dossier(" ".join(sentences), self._questions)

    def _add_at_random_depth(self, text: str) -> None:
        self._facts.append(_Fact(self._rng.random(), text))
