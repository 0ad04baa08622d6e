"""Walks a compiled grammar over text, as generation would."""


def grammar_accepts(start, tokenizer, text):
    """Returns whether the masks allow each of the text's tokens, and then an end token."""
    matcher = start.copy()
    for token in (*tokenizer.encode(text), min(tokenizer.stop_tokens)):
        if not int.from_bytes(matcher.mask(), "little") >> token & 1:
            return False
        matcher.accept_token(token)
    return True
