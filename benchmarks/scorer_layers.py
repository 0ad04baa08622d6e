"""Where a scorer ranks the chunk that answers a question, by the number of layers that it runs.

python benchmarks/scorer_layers.py SmolLM2-135M-Q8_0.gguf 2 3 4 7 20
"""

import statistics
import sys
from collections import defaultdict

from lucebox.bench.dossier import dossier
from lucebox.bench.prose import sentences
from lucebox.chat.compression.chunks import chunks_of
from lucebox.loader.instance import ModelInstance
from lucebox.settings import load_settings

KINDS = ("needles", "no shared wording")


def ranks(path: str, layers: int) -> dict[str, list[int]]:
    settings = load_settings(
        model=path,
        prefill_compression="always",
        prefill_drafter=path,
        prefill_exit_layers=layers,
        prefill_score_layers=layers,
    )
    instance = ModelInstance.load(settings)
    scorer = instance.model.scorer
    assert scorer
    text, questions = dossier(sentences(420, 1), 1)
    chunks, found = chunks_of(text, scorer.tokenizer.encode_plain), defaultdict(list)
    for kind, question, answer in (q for q in questions if q.kind in KINDS):
        ids, query = [chunk.tokens for chunk in chunks], scorer.tokenizer.encode_plain(question)
        scores = scorer.score(ids, query, instance.engine.tasks, lambda: False)
        best = max(s for s, chunk in zip(scores, chunks, strict=True) if answer in chunk.text)
        found[f"{kind}, of {len(chunks)} chunks"].append(int((scores >= best).sum()))
    instance.close()
    return found


if __name__ == "__main__":
    for layers in map(int, sys.argv[2:]):
        for kind, found in ranks(sys.argv[1], layers).items():
            print(f"{layers} layers, {kind}: median {statistics.median(found)}, worst {max(found)}")
