"""Speculative decoding: drafters propose a tree of tokens, and the model verifies it in one step.

The model still samples every token, so a draft changes only the speed.
"""
