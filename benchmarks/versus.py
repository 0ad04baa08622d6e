"""Times lucebox and a peer on the same files, in turns, and prints medians with their ratios.

    python benchmarks/versus.py PEER.py model.gguf other.gguf@4096

`@N` is the depth. PEER.py takes a file, --depth and --runs, and prints {"prefill": x, "decode": y}.
"""

import argparse
import json
import statistics
import subprocess
import sys


def rates(*command: str) -> dict[str, float]:
    output = subprocess.run([sys.executable, *command], check=True, stdout=subprocess.PIPE).stdout
    return json.loads(output)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer")
    parser.add_argument("files", nargs="+")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()

    for file in args.files:
        path, _, depth = file.partition("@")
        work = path, "--depth", depth or "0", "--runs", "1"
        rounds = [
            (rates("-m", "lucebox", "bench", "--json", *work), rates(args.peer, *work))
            for _ in range(args.rounds)
        ]
        for name in ("prefill", "decode"):
            ours, theirs = (statistics.median(pair[i][name] for pair in rounds) for i in (0, 1))
            print(f"{file} {name}: {ours:.1f} / {theirs:.1f} = {ours / theirs:.2f}x", flush=True)


if __name__ == "__main__":
    main()
