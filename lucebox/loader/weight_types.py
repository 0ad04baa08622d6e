"""Names the types in which a model's weights are loaded."""

from collections import Counter
from collections.abc import Iterable

from lucebox.engine import Tensor


def weight_types_of(tensors: Iterable[Tensor]) -> list[str]:
    """Lists the types of the matrices, with the one that holds most weights first."""
    counts: Counter[str] = Counter()
    for tensor in tensors:
        if not tensor.is_vector:
            counts[tensor.type.name.lower()] += tensor.rows * tensor.columns
    return [name for name, _ in counts.most_common()]
