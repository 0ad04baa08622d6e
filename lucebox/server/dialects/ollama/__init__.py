"""This dialect is Ollama's API. Its handlers are in `generating` and `embedding`."""
