"""The KV cache's pages and state slots, the prefix cache over them, and its copy on disk."""
