"""Real embedding and reranking models, and texts to try them on."""

from support import tiny

STORED = tiny.DATA / "pooling_real.npz"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
EMBEDDERS = [MINILM, "intfloat/e5-small-v2"]
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"

QUERIES = [
    "Why does the sea rise and fall?",
    "how to keep bread from going stale",
    "What does a mutex protect against?",
]
PASSAGES = [
    "Tides come from the Moon's pull on the oceans, and most coasts see two high waters a day.",
    "A storm surge is water that strong winds push ashore; it can flood a town within an hour.",
    "Wrap a loaf in cloth and leave it at room temperature, since a fridge dries it out faster.",
    "Sourdough rises slowly, because wild yeast and bacteria work on the flour for many hours.",
    "A lock lets one thread at a time change shared data, which prevents race conditions.",
    "def retry(f, n=3):\n    for _ in range(n):\n        try: return f()\n        except: pass",
    "Zürich's café owners—naïve or not—raised prices by 12.5% in 2024. 東京も同じです。",
    "The lighthouse keeper counted 1,204 waves before dawn, and wrote each of them down. " * 12,
]
