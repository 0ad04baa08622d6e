"""Prompts as text, from a vendor's template or from one that a test writes."""

import tempfile
from functools import cache
from pathlib import Path

from lucebox.chat.cards import ModelCard
from lucebox.chat.conversation import Conversation
from lucebox.chat.prompt import PromptBuilder
from lucebox.models import ARCHITECTURES, open_checkpoint
from lucebox.settings import Settings
from support import vendors


class Prompter:
    def __init__(self, model, **settings):
        self.tokenizer = open_checkpoint(model).load_tokenizer()
        defaults = ARCHITECTURES["llama"].chat
        self.builder = PromptBuilder(self.tokenizer, Settings(**settings), ModelCard(), defaults)

    def tokens(self, messages, tools=()):
        return self.builder.build(Conversation(tuple(messages), tuple(tools)), thinking=True).tokens

    def text(self, messages, tools=()):
        return b"".join(map(self.tokenizer.token_bytes, self.tokens(messages, tools))).decode()


@cache
def of_vendor(name):
    with tempfile.TemporaryDirectory() as folder:
        return Prompter(vendors.write_model(Path(folder), name))


def of_source(source, model, folder, **settings):
    path = folder / "template.jinja"
    path.write_text(source)
    return Prompter(model, chat_template_file=path, **settings)
