"""Wherever pictures lie in a text, compression keeps them whole and shows the scorer none."""

import random

from lucebox.chat.attachments import MARK, Attachment, without_marks
from lucebox.chat.compression.chunks import join_chunks, split_into_chunks
from lucebox.chat.compression.spans import whole_prompt_group
from lucebox.chat.conversation import Message
from lucebox.pictures import Picture
from support.vision import image_file

MARKS = [Attachment(Picture.from_file(image_file(seed=seed)), "").mark for seed in range(3)]
TEXTS = ["\n", "\n\n", " ", "Why?", "A word. " * 30, "x" * 150, "x" * 950, "more " * 300]


def test_no_picture_is_lost_cut_or_scored():
    rng = random.Random(0)
    spans = 0
    for _ in range(300):
        content = "".join(rng.choices([*MARKS, *TEXTS], k=rng.randint(1, 12)))
        message = Message(rng.choice(["user", "tool"]), content)
        group = whole_prompt_group([message], lambda text: len(without_marks(text)))
        assert not any(map(str.isdigit, group.query))
        for span in group.spans:
            spans += 1
            chunks = split_into_chunks(span.text, lambda text: list(text.encode()))
            assert all(chunk.tokens and not any(map(str.isdigit, chunk.text)) for chunk in chunks)
            kept = {index for index in range(len(chunks)) if rng.random() < 0.3}
            for result in (span.content_with(join_chunks(chunks, kept)), span.shortest_content):
                assert MARK.findall(result) == MARK.findall(content)
                assert not any(map(str.isdigit, without_marks(result)))
    assert spans > 100
