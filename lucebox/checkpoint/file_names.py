"""Reads what the names of GGUF files say: which are models, their quantisation, and their parts."""

import re
from collections.abc import Iterable
from pathlib import PurePath

from lucebox.errors import CheckpointError

DEFAULT_QUANT = "Q4_K_M"
DEFAULT_DRAFT_QUANT = "Q8_0"
LISTING_FILE = ".listing"  # This file, beside a download, names all files of its repository.
PARTIAL_SUFFIX = ".partial"  # An unfinished download ends with this.

SPLIT_NAME = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf")
# These are the kinds of drafter, the fastest first.
DRAFTER_KINDS = ("dflash2", "dflash", "mtp", "dspark", "eagle3")
GEMMA_ASSISTANT = re.compile(r"gemma.?4.*[-_.]it[-_.](qat[-_.].*)?assistant")

_WORD_START = r"(?<![a-z0-9])"
_WORD_END = r"(?![a-z0-9])"
_QUANT_SUFFIX = rf"_(?:\d|k|x{{0,2}}[sl]|m|nl|p|k[stl]|kss|r\d){_WORD_END}"
QUANT_TAG = re.compile(
    rf"{_WORD_START}(?:UD-)?(?:[it]?q\d|b?f16|f32|mxfp4|nvfp4){_WORD_END}(?:{_QUANT_SUFFIX})*",
    re.IGNORECASE,
)
# In model-Q4_K_M-f16-emb.gguf, the second type is only that of one tensor.
TENSOR_TAG = re.compile(
    rf"{QUANT_TAG.pattern}[-_.](?:emb[a-z]*|out(?:put)?){_WORD_END}", re.IGNORECASE
)


def split_parts(name: str) -> list[str]:
    """Returns the names of all the files of a checkpoint, given the name of any one."""
    match = SPLIT_NAME.fullmatch(name)
    if not match:
        return [name]
    stem, count = match.groups()
    return [f"{stem}-{part:05}-of-{count}.gguf" for part in range(1, max(1, int(count)) + 1)]


def words_of(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", name.lower())


def drafter_kind(name: str) -> str | None:
    """Returns None for a model. One that merely includes an MTP head often has MTP in its name."""
    path = PurePath(name.lower())
    words = words_of(path.name)
    for kind in DRAFTER_KINDS:
        if kind in words[:1] or kind == path.parent.name or (kind in words and kind != "mtp"):
            return kind
    # Google calls the MTP heads of Gemma 4 its assistants.
    return "mtp" if GEMMA_ASSISTANT.search(path.name) else None


def gguf_checkpoints(names: Iterable[str]) -> list[str]:
    """Returns the first file of each model and drafter, without projectors and imatrix files."""
    files = sorted({split_parts(name)[0] for name in names if name.endswith(".gguf")})
    # macOS leaves a `._` file beside each one that it copies.
    files = [name for name in files if not re.search(r"mmproj|(^|/)\._", name, re.IGNORECASE)]
    plain = [name for name in files if "imatrix" not in PurePath(name).name.lower()]
    # Some publishers put "imatrix" in the name of every quantisation that was made with one.
    marked = [
        name
        for name in files
        if name not in plain and QUANT_TAG.search(name) and words_of(name)[0] != "imatrix"
    ]
    return sorted(plain + marked) if len(marked) > 1 or not plain else plain


def gguf_candidates(names: Iterable[str], *, for_draft: bool = False) -> list[str]:
    """Returns the models. For a draft model, it returns the drafters if there are any."""
    checkpoints = gguf_checkpoints(names)
    drafters = [name for name in checkpoints if drafter_kind(name)]
    if for_draft and drafters:
        return drafters
    return [name for name in checkpoints if name not in drafters]


def choose_gguf(names: list[str], tag: str | None, label: str, *, for_draft: bool = False) -> str:
    """Returns the first file of the checkpoint that `tag` names. It may be a file's whole name."""
    if tag and tag.endswith(".gguf"):
        exact = [name for name in names if tag in (name, PurePath(name).name)]
        if exact:
            return split_parts(min(exact, key=len))[0]
    candidates = gguf_candidates(names, for_draft=for_draft)
    if not candidates and gguf_checkpoints(names):
        raise CheckpointError(f"{label} holds only drafters: name it with --draft, beside a model")
    if not candidates:
        raise CheckpointError(f"{label} holds no {'GGUF file' if tag else 'model'}")

    if tag:
        # A lone file with "imatrix" in its name is no candidate, unless the tag says so too.
        if "imatrix" in words_of(tag) and QUANT_TAG.search(tag):
            candidates = [one for name in names for one in gguf_candidates([name])]
        matches = [name for name in candidates if has_tag(name, tag)]
    elif len(candidates) == 1 or drafter_kind(candidates[0]):
        matches = candidates
    else:
        matches = [name for name in candidates if has_tag(name, DEFAULT_QUANT)]
    if matches:
        return min(matches, key=_rank)
    problem = f"has no {tag} file" if tag else "holds several models, so add :QUANT"
    raise CheckpointError(f"{label} {problem}; it has {', '.join(candidates)}")


def shortest_tag(name: str, names: list[str], *, for_draft: bool = False) -> str:
    """Returns what to write after a colon to choose this file: its quantisation, or its name."""
    for tag in QUANT_TAG.findall(name)[-1:]:
        if choose_gguf(names, tag, name, for_draft=for_draft) == name:
            return str(tag)
    return name


def has_tag(name: str, tag: str) -> bool:
    """A tag is whole words, so Q4_K is not in Q4_K_M, nor F16 in BF16."""
    tag = tag.removesuffix(".gguf")
    if kind := drafter_kind(tag):
        # A drafter's kind and its quantisation lie apart in its name, as in mtp-model-Q8_0.
        rest = re.sub(rf"^{kind}[-_]?", "", tag, flags=re.IGNORECASE)
        if rest != tag:
            return drafter_kind(name) == kind and (not rest or has_tag(name, rest))
    pattern = rf"{_WORD_START}{re.escape(tag)}{_WORD_END}(?!{_QUANT_SUFFIX})"
    name = TENSOR_TAG.sub("", name)
    matches = list(re.finditer(pattern, name, re.IGNORECASE))
    if not matches:
        return False
    # In model-qat-q4_0-Q8_0.gguf, only the last quantisation is the file's own.
    return not (QUANT_TAG.fullmatch(tag) and QUANT_TAG.search(name, matches[-1].end()))


def _rank(name: str) -> tuple[int, bool, bool, bool, int]:
    """The lowest rank wins. Unsloth's UD-Q4_K_M stands in for a Q4_K_M only if there is none.

    So does a file with MTP in its name, which may be a head alone.
    """
    words = words_of(name)
    kind = drafter_kind(name)
    is_default = has_tag(name, DEFAULT_DRAFT_QUANT if kind else DEFAULT_QUANT)
    kind_rank = DRAFTER_KINDS.index(kind) if kind else 0
    return kind_rank, not is_default, "mtp" in words, "ud" in words, len(name)
