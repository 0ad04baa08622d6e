"""Loads a model and generates with it. Deals in token ids, never text."""
