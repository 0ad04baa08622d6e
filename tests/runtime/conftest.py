import pytest

from support.scheduling import Bench


@pytest.fixture
def bench(tiny_model):
    made = []
    yield lambda path=tiny_model, **options: made.append(Bench(path, **options)) or made[-1]
    for each in made:
        each.close()
