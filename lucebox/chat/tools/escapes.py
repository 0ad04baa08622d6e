"""Decodes the escapes in a quoted string. One that is invalid stays as it was written.

A model that writes an invalid escape was not escaping its backslashes. So where a string has one,
`\\b` and `\\f` are taken for parts of a pattern, and a Windows path with one is left as it is.
"""

import re

SIMPLE_ESCAPES = {'"': '"', "\\": "\\", "/": "/", "b": "\b", "f": "\f", "n": "\n", "r": "\r"}
SIMPLE_ESCAPES |= {"t": "\t", "'": "'"}
DOUBTFUL_ESCAPES = (r"\b", r"\f")

# Each pattern matches any escape. Its group is set for those that are valid.
JSON_ESCAPE = re.compile(r'\\(?:(["\\/bfnrt]|u[0-9a-fA-F]{4})|.)', re.S)
PYTHON_ESCAPE = re.compile(
    r"""\\(?:(["'\\/bfnrt]|0(?:[0-7]{2})?|x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}"""
    r"|U00(?:0[0-9a-fA-F]|10)[0-9a-fA-F]{4})|.)",
    re.S,
)
_NAME = r"[\w.$%()~*-]"
WINDOWS_PATH = re.compile(
    rf"""(?<!{_NAME})(?<!\\)(
        (?: [A-Za-z]:(?!\\n[\\ ])             # A drive, but not the end of `if x:` in code.
          | (?<!:)\\\\{_NAME}*                # A server.
          | {_NAME}+(?=\\[^\Wbfnrtu]\w)       # A folder, if an invalid escape follows it.
          | \.\.?
        )
        (?:\\{_NAME}+(?:\ [A-Z(]{_NAME}*)*)*  # Names may have spaces, as `Program Files` has.
    )""",
    re.X,
)
LONGEST_ESCAPE = len(r"\ud83c\udf0a")


def decode(written: str, escape: re.Pattern[str]) -> str:
    if not _has_invalid_escape(written, escape):
        return _join_surrogates(escape.sub(_meaning, written))
    decoded = ""
    for index, part in enumerate(WINDOWS_PATH.split(written)):
        is_path = index % 2 == 1
        if is_path and _has_invalid_escape(part, escape):
            decoded += part
        else:
            decoded += escape.sub(_cautious_meaning, part)
    return _join_surrogates(decoded)


def decode_start(written: str, escape: re.Pattern[str]) -> str:
    """Decodes as much of an unfinished string as the rest of it cannot change."""
    end = len(written.rstrip("\\"))
    for path in WINDOWS_PATH.finditer(written):
        if path.end() >= end - len(" "):
            end = path.start()
    for match in escape.finditer(written):
        may_grow = match[0][1] in "0xuU" and match.start() > len(written) - LONGEST_ESCAPE
        if may_grow or match[0] in DOUBTFUL_ESCAPES:
            end = min(end, match.start())
            break
    # The cut may have fallen inside a path, or between the halves of a surrogate pair.
    for path in WINDOWS_PATH.finditer(written):
        if path.start() < end < path.end():
            end = path.start()
    return decode(written[:end], escape).rstrip("\ufffd")


def _has_invalid_escape(written: str, escape: re.Pattern[str]) -> bool:
    return "" in escape.findall(written)


def _meaning(escape: re.Match[str]) -> str:
    code = escape[1]
    if code in SIMPLE_ESCAPES:
        return SIMPLE_ESCAPES[code]
    return chr(int(code, 8) if code.isdigit() else int(code[1:], 16))


def _cautious_meaning(escape: re.Match[str]) -> str:
    return _meaning(escape) if escape[1] and escape[0] not in DOUBTFUL_ESCAPES else escape[0]


def _join_surrogates(text: str) -> str:
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
