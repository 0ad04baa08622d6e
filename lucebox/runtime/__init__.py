"""Generation on token ids: the scheduler, the KV cache and speculation. It knows no text."""
