"""Jinja's sandbox keeps a template from the host. This one also meters its time and memory."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from contextvars import ContextVar
from functools import wraps
from typing import Any, NoReturn

from jinja2 import Template, nodes
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

from lucebox.chat.templates.meter import (
    CHARACTERS_PER_STEP,
    ITEMS_PER_STEP,
    Meter,
    TemplateLimitError,
)

MAX_NUMBER_BITS = 16384  # Python prints no integer that is longer.

DICT_ATTRIBUTES = frozenset(dir(dict))
CONSTANT_TIME_FILTERS = ("length", "count", "default", "d", "first", "last", "attr")
# These filters and methods turn a container into text.
PRINTERS = ("tojson", "string", "join", "pprint", "format", "safe", "trim")
# These build as many characters or items as a number among their arguments says.
PADDERS = ("center", "ljust", "rjust", "zfill", "batch", "slice", "round", "to_bytes", "tojson")
FIELD_WIDTH = re.compile(r"(?:%|\{\w*:)[^\w%{}]{0,3}(\d{1,18})")

# Jinja evaluates constant expressions while it compiles, and leaves those that raise for the
# render. No meter is set then, so nothing that is metered can run early.
_meter: ContextVar[Meter] = ContextVar("meter")


class MeteredEnvironment(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"+", "*", "**", "%"})

    def __init__(self, filters: dict[str, Callable[..., Any]], **options: Any) -> None:
        super().__init__(finalize=_printable, **options)
        del self.globals["lipsum"]  # It writes random text of any length.
        for name, function in (self.filters | filters).items():
            is_cheap = name in CONSTANT_TIME_FILTERS
            self.filters[name] = function if is_cheap else _metered_filter(name, function)
        self.filters |= {"_step": _step, "_concat": _concat}

    def metered_template(self, tree: nodes.Template, variables: dict[str, Any]) -> Template:
        """Compiles a parsed template, which only `render_metered` can then run."""
        return self.from_string(_Instrumenter().visit(tree).set_environment(self), variables)

    def handle_exception(self, source: str | None = None) -> NoReturn:
        """Jinja would rewrite the traceback into a cycle, which keeps all that its callers hold."""
        raise

    def getattr(self, obj: Any, attribute: str) -> Any:
        """Reads plain data without the sandbox's checks, which take most of a render's time."""
        kind = type(obj)
        if kind is dict and attribute not in DICT_ATTRIBUTES and attribute in obj:
            return obj[attribute]
        if kind is Namespace and not attribute.startswith("_"):
            try:
                return getattr(obj, attribute)
            except AttributeError:
                pass
        return super().getattr(obj, attribute)

    def concat(self, pieces: Iterable[str]) -> str:
        """Jinja joins all output with this: that of a macro, of a block and of the template."""
        meter = _meter.get()
        size = 0
        kept = []
        for piece in pieces:
            size += len(piece)
            meter.check_size(size)
            kept.append(piece)
        meter.step(size // CHARACTERS_PER_STEP)
        return "".join(kept)

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        meter = _meter.get()
        # The sandbox hands out `str.format` in a wrapper.
        method = getattr(function, "__wrapped__", function)
        subject = getattr(method, "__self__", None)
        if isinstance(subject, str | bytes | int):
            if method.__name__ == "join" and args:
                args = (list(args[0]), *args[1:])
                _check_call(meter, "join", args[0], [subject])
            else:
                # Jinja passes variables of its own, whose names start with an underscore.
                named = [value for name, value in kwargs.items() if not name.startswith("_")]
                _check_call(meter, method.__name__, subject, [*args, *named])
        return meter.count(super().call(context, function, *args, **kwargs))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        meter = _meter.get()
        if operator != "+":  # A sum at most doubles, so it is enough to check it afterwards.
            _check_operation(meter, operator, left, right)
        return meter.count(self.binop_table[operator](left, right))


def render_metered(template: Template, context: dict[str, Any]) -> str:
    token = _meter.set(Meter(context))
    try:
        return template.render(context)
    finally:
        _meter.reset(token)


class _Instrumenter(NodeTransformer):
    """Meters loops and `~`, for which the sandbox has no hook."""

    def visit_For(self, loop: nodes.For) -> nodes.Node:
        self.generic_visit(loop)
        if loop.test:
            loop.test = _filtered(loop.test, "_step")
        step = _filtered(nodes.Const(None, lineno=loop.lineno), "_step")
        loop.body.insert(0, nodes.ExprStmt(step, lineno=loop.lineno))
        return loop

    def visit_Concat(self, concat: nodes.Concat) -> nodes.Node:
        self.generic_visit(concat)
        return _filtered(nodes.List(concat.nodes, lineno=concat.lineno), "_concat")


def _filtered(value: nodes.Node, name: str) -> nodes.Filter:
    return nodes.Filter(value, name, [], [], None, None, lineno=value.lineno)


def _step(value: Any) -> Any:
    _meter.get().step()
    return value


def _printable(value: Any) -> Any:
    if not isinstance(value, str):
        _meter.get().check_text_of(value)
    return value


def _concat(values: list[Any]) -> Any:
    meter = _meter.get()
    meter.check_text_of(values)
    return meter.count("".join(map(str, values)))


def _metered_filter(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    # Some filters ask Jinja for its context or environment, which comes before their subject.
    subject_at = 1 if hasattr(function, "jinja_pass_arg") else 0

    @wraps(function)
    def metered(*args: Any, **kwargs: Any) -> Any:
        meter = _meter.get()
        subject, *others = args[subject_at:]
        if name == "join" and isinstance(subject, Iterator):
            subject = list(subject)
        _check_call(meter, name, subject, [*others, *kwargs.values()])
        if isinstance(subject, list | tuple | dict | range):
            meter.step(len(subject) // ITEMS_PER_STEP)
        return meter.count(function(*args[:subject_at], subject, *others, **kwargs))

    return metered


def _check_call(meter: Meter, name: str, subject: Any, arguments: Sequence[Any]) -> None:
    """Refuses a filter or a method before it builds something far larger than its inputs."""
    if name in PRINTERS and (arguments or not isinstance(subject, str)):
        meter.check_text_of([subject, *arguments])
    if not arguments:
        return
    if name in PADDERS:
        meter.check_size(max((n for n in arguments if isinstance(n, int)), default=0))
    elif name == "join" and isinstance(subject, Sized):
        meter.check_size(len(subject) * _width(arguments[0]))
    elif isinstance(subject, str):
        meter.check_size(_inserted_size(name, subject, arguments))


def _inserted_size(name: str, text: str, arguments: Sequence[Any]) -> int:
    match name, arguments:
        case "replace", [str(old), str(new), *_]:
            return text.count(old) * len(new)
        case "indent", [width, *_]:
            return (text.count("\n") + 1) * _width(width)
        case "expandtabs", [width]:
            return text.count("\t") * _width(width)
        case "format", _:
            return sum(map(int, FIELD_WIDTH.findall(text)))
    return 0


def _width(padding: Any) -> int:
    if isinstance(padding, str):
        return len(padding)
    return padding if isinstance(padding, int) else 0


def _check_operation(meter: Meter, operator: str, left: Any, right: Any) -> None:
    match operator, left, right:
        case "*", int(), int():
            _check_bits(left.bit_length() + right.bit_length())
        case "**", int(), int():
            _check_bits((left.bit_length() - 1) * right)
        case ("*", Sized() as items, int(times)) | ("*", int(times), Sized() as items):
            meter.check_size(len(items) * times)
        case "%", str(), _:
            _check_call(meter, "format", left, [right])


def _check_bits(bits: int) -> None:
    if bits > MAX_NUMBER_BITS:
        raise TemplateLimitError(f"builds a number of over {MAX_NUMBER_BITS} bits")
