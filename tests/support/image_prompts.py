"""Gives a `Rig` prompts of tokens and pictures."""

from array import array
from itertools import chain

from lucebox.pictures import Picture
from support import tiny, vision
from support.scheduling import SEEDED

PICTURES = [Picture.from_file(vision.image_file(72, 24, seed)) for seed in range(4)]
FIRST, SECOND, THIRD, _ = PICTURES
TEXT = tiny.PROMPT[:30]


def request_for(on, *parts, count=6):
    """Each part is a picture or some tokens."""
    image_tokens = on.model.vision.tokens

    def tokens_of(part):
        if isinstance(part, Picture):
            return chain.from_iterable(map(tokens_of, image_tokens.pieces(part)))
        return on.model.tokenizer.encode(part) if isinstance(part, str) else part

    prompt = array("i", chain.from_iterable(map(tokens_of, parts)))
    images = image_tokens.locate(prompt, PICTURES)
    return on.request(prompt, count, SEEDED, images=images)


def ask(on, *parts, **options):
    request = request_for(on, *parts, **options)
    on.run(request)
    assert not request.sink.error
    return request
