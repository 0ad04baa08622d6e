"""One run of the suites, with all that is needed to explain it later."""

from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, Field, ValidationError

from lucebox.bench.client import Json, ServerError
from lucebox.bench.measure import Measure
from lucebox.bench.suites import SUITES, Setup
from lucebox.console import progress_bar
from lucebox.errors import LuceboxError, first_problem


class Outcome(BaseModel):
    measures: list[Measure] = []
    error: str | None = None  # that ended the suite early


def run_suite(name: str, setup: Setup) -> Outcome:
    outcome = Outcome()
    try:
        for measure in SUITES[name](setup):
            outcome.measures.append(measure)
    except ServerError as error:
        outcome.error = str(error)
    return outcome


class Snapshot(BaseModel):
    format: Literal[1] = 1
    taken_at: datetime = Field(default_factory=lambda: datetime.now(UTC).replace(microsecond=0))
    url: str
    model: str
    props: Json | None
    host: Json  # where the benchmark ran, which need not be where the server did
    suites: dict[str, Outcome]

    @classmethod
    def take(cls, setup: Setup, names: list[str], host: Json) -> Self:
        if unknown := [name for name in names if name not in SUITES]:
            raise LuceboxError(f"there is no suite '{unknown[0]}': use {', '.join(SUITES)}")
        client, suites = setup.client, {}
        with progress_bar(f"Benchmarking {client.model}", len(names)) as advance:
            for name in names:
                suites[name] = run_suite(name, setup)
                advance(1)
        return cls(url=client.url, model=client.model, props=client.props, host=host, suites=suites)

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            return cls.model_validate_json(path.read_bytes().removeprefix(b"\xef\xbb\xbf"))
        except OSError as error:
            raise LuceboxError(f"cannot read {path}: {error.strerror}") from None
        except ValidationError as error:
            problem = ": ".join(filter(None, first_problem(error)))
            raise LuceboxError(f"{path} is not a benchmark snapshot: {problem}") from None

    @property
    def measures(self) -> dict[tuple[str, str], Measure]:
        return {(m.metric, m.case): m for o in self.suites.values() for m in o.measures}

    @property
    def errors(self) -> list[str]:
        return [f"{name}: {o.error}" for name, o in self.suites.items() if o.error]

    @property
    def circumstances(self) -> dict[str, Any]:
        return dict(_leaves("", {"model": self.model, "host": self.host, "props": self.props}))


def _leaves(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    if not isinstance(value, dict):
        yield path, value
        return
    for key, member in value.items():
        yield from _leaves(f"{path}.{key}" if path else key, member)


def all_keys(mappings: Iterable[dict[Any, Any]]) -> list[Any]:
    return list({key: None for mapping in mappings for key in mapping})
