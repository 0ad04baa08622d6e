"""Runs the suites, and records their results with the server's settings and the host's facts."""

from collections.abc import Iterable, Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self, TypeVar

from pydantic import BaseModel, Field, ValidationError

from lucebox.bench.connection import Json, ServerError
from lucebox.bench.measure import Measurement
from lucebox.bench.suites import SUITES, SuiteConfig
from lucebox.console import progress_bar
from lucebox.errors import LuceboxError, first_problem

Key = TypeVar("Key")


class SuiteResult(BaseModel):
    measures: list[Measurement] = []
    error: str | None = None  # the error that ended the suite early


class MeasurementKey(NamedTuple):
    metric: str
    case: str


def parse_suites(text: str | None) -> list[str]:
    """Returns the suites in a comma-separated list, or all of them if there is no list."""
    if not text:
        return list(SUITES)
    names = text.lower().replace(",", " ").split()
    for name in names:
        if name not in SUITES:
            raise LuceboxError(f"there is no suite '{name}': use {', '.join(SUITES)}")
    return names


def run_suite(name: str, config: SuiteConfig) -> SuiteResult:
    """Keeps what the suite has measured even if the server then fails."""
    result = SuiteResult()
    try:
        for measurement in SUITES[name](config):
            result.measures.append(measurement)
    except ServerError as error:
        result.error = str(error)
    return result


class BenchmarkSnapshot(BaseModel):
    """One run of `lucebox benchmark`. The fields are its stored JSON format."""

    format: Literal[1] = 1
    taken_at: datetime = Field(default_factory=lambda: datetime.now(UTC).replace(microsecond=0))
    url: str
    model: str
    props: Json | None
    host: Json  # the machine that ran the benchmark, which need not be the server's
    suites: dict[str, SuiteResult]

    @classmethod
    def take(cls, config: SuiteConfig, suite_names: list[str], host: Json) -> Self:
        client = config.client
        suites = {}
        with progress_bar(f"Benchmarking {client.model}", len(suite_names)) as advance:
            for name in suite_names:
                suites[name] = run_suite(name, config)
                advance(1)
        return cls(url=client.url, model=client.model, props=client.props, host=host, suites=suites)

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            return cls.model_validate_json(path.read_text("utf-8-sig", errors="replace"))
        except OSError as error:
            raise LuceboxError(f"cannot read {path}: {error.strerror}") from None
        except ValidationError as error:
            problem = ": ".join(filter(None, first_problem(error)))
            raise LuceboxError(f"{path} is not a benchmark snapshot: {problem}") from None

    @property
    def measurements(self) -> dict[MeasurementKey, Measurement]:
        found = {}
        for result in self.suites.values():
            for measurement in result.measures:
                found[MeasurementKey(measurement.metric, measurement.case)] = measurement
        return found

    @property
    def errors(self) -> list[str]:
        return [f"{name}: {result.error}" for name, result in self.suites.items() if result.error]

    @property
    def settings(self) -> dict[str, Any]:
        """Returns the model, the host's facts and the server's properties under dotted keys."""
        return _flatten({"model": self.model, "host": self.host, "props": self.props})


def _flatten(tree: Json, prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        if isinstance(value, dict):
            flat |= _flatten(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def all_keys(mappings: Iterable[Mapping[Key, Any]]) -> list[Key]:
    """Returns each key once, in the order of first appearance."""
    return list(dict.fromkeys(key for mapping in mappings for key in mapping))
