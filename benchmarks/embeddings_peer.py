"""Runs sentence-transformers for embeddings.py: it answers each line of JSON with another.

python benchmarks/embeddings_peer.py FOLDER THREADS embed|rerank
"""

import json
import sys
import time


def main(folder: str, threads: str, task: str) -> None:
    import torch
    from sentence_transformers import CrossEncoder, SentenceTransformer

    torch.set_num_threads(int(threads))
    model = (CrossEncoder if task == "rerank" else SentenceTransformer)(folder, device="cpu")
    for line in sys.stdin:
        job = json.loads(line)
        began = time.perf_counter()
        if task == "rerank":
            pairs = [(job["query"], text) for text in job["texts"]]
            values = model.predict(pairs, batch_size=job["batch_size"])
        else:
            values = model.encode(job["texts"], batch_size=job["batch_size"])
        seconds = time.perf_counter() - began
        print(json.dumps({"seconds": seconds, "values": values.tolist()}), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
