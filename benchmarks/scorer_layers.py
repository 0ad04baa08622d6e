"""Shows where a scorer ranks the chunk that answers a question, by how many layers it runs.

python benchmarks/scorer_layers.py SmolLM2-135M-Q8_0.gguf 2 3 4 7 20
"""

import statistics
import sys
from collections import defaultdict
from contextlib import closing

from lucebox.bench.dossier import QuestionKind, make_dossier
from lucebox.bench.prose import sentences
from lucebox.chat.compression.chunks import split_into_chunks
from lucebox.loader.instance import ModelInstance
from lucebox.settings import load_settings

KINDS = (QuestionKind.NEEDLE, QuestionKind.PARAPHRASE)
FILLER_SENTENCES = 420  # These make a document of about 4000 tokens.
SEED = 1


def answer_ranks(instance: ModelInstance) -> dict[str, list[int]]:
    """Returns the rank of each question's answer, under a label for its kind. The best is 1."""
    scorer = instance.model.scorer
    assert scorer
    encode = scorer.tokenizer.encode_plain
    dossier = make_dossier(sentences(FILLER_SENTENCES, SEED), SEED)
    chunks = split_into_chunks(dossier.text, encode)
    tokens = [chunk.tokens for chunk in chunks]

    ranks = defaultdict(list)
    for question in dossier.questions:
        if question.kind not in KINDS:
            continue
        scores = scorer.score(tokens, encode(question.text), instance.engine.tasks, lambda: False)
        holders = [index for index, chunk in enumerate(chunks) if question.answer in chunk.text]
        rank = int((scores >= scores[holders].max()).sum())
        ranks[f"{question.kind}, of {len(chunks)} chunks"].append(rank)
    return ranks


def report(path: str, layers: int) -> None:
    settings = load_settings(
        model=path,
        prefill_compression="always",
        prefill_drafter=path,
        prefill_exit_layers=layers,
        prefill_score_layers=layers,
    )
    with closing(ModelInstance.load(settings)) as instance:
        for label, ranks in answer_ranks(instance).items():
            median = statistics.median(ranks)
            print(f"{layers} layers, {label}: median {median}, worst {max(ranks)}")


if __name__ == "__main__":
    for argument in sys.argv[2:]:
        report(sys.argv[1], int(argument))
