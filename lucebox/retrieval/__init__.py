"""Embeddings and reranking: from a client's texts to a pooling model's inputs and results."""
