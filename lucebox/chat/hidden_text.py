"""Finds out whether a model wrote more than the reply that its client was shown.

Any client that sends the same reply gets its ids from the token history, so they must hold nothing
else. Whatever the parsers drop, and for whichever reason, is a surplus over the reply's own text.
"""

import json
import re
from collections import Counter

from lucebox.chat.conversation import Message, ToolCall
from lucebox.chat.output_form import OutputForm
from lucebox.chat.thinking import framing_of

# A reply may lose this many blanks and punctuation marks, and this many more for each call.
REPLY_SLACK = 8
CALL_SLACK = 32
CALL_INDENT = 4  # A model may indent the JSON of a call by this much.
# Models differ in how they use these words in a call. The last is that of an exponent.
CALL_WORDS = frozenset(
    {"type", "function", "name", "arguments", "parameters", "true", "false", "null", "none", "e"}
)

WORD_OR_CHARACTER = re.compile(r"[^\W\d_]+|.", re.DOTALL)
JSON_ESCAPES = re.compile(r"""(?:\\(?:u[0-9a-fA-F]{4}|["\\/bfnrt]))+""")


def has_hidden_text(generated: bytes, reply: Message, form: OutputForm, *, has_block: bool) -> bool:
    """`has_block` says whether the generated text starts with, or in, a thinking block."""
    try:
        text = generated.decode()
    except UnicodeDecodeError:
        return True  # The client saw replacement characters, which stand for any bytes.

    shown = [reply.reasoning.strip(), reply.content.strip()]  # The history's hash strips them too.
    if has_block and form.markers:
        # Some models write the opener even if the prompt has it.
        shown += [form.markers.opener, form.markers.label, form.markers.closer]
        shown += form.markers.reply_tags
    shown += framing_of(form.markers).headers
    if call_format := form.call_format:
        for written in map(call_format.write, reply.calls):
            shown += [call_format.opener, written.removeprefix(call_format.opener)]

    surplus = _pieces(text) - _pieces("\n".join(shown))
    words = {piece for piece in surplus if piece.isalpha()}
    if words - CALL_WORDS or (words and not reply.calls):
        return True
    size = sum(len(piece) * count for piece, count in surplus.items())
    return size > REPLY_SLACK + sum(map(_slack, reply.calls))


def _pieces(text: str) -> Counter[str]:
    """Counts words and other characters, whatever their order, case and escapes."""
    text = JSON_ESCAPES.sub(lambda escapes: json.loads(f'"{escapes[0]}"'), text)
    return Counter(WORD_OR_CHARACTER.findall(text.lower()))


def _slack(call: ToolCall) -> int:
    body = {"name": "", "arguments": call.arguments}
    return CALL_SLACK + len(json.dumps(body, indent=CALL_INDENT)) - len(json.dumps(body))
