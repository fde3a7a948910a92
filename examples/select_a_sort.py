"""SelectionCache without convolution: finds NumPy's fastest sort, once for each type and rough size."""

import functools
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from convengine.selection import SelectionCache, fastest

Algorithm = Literal["quicksort", "stable"]
ALGORITHMS: tuple[Algorithm, ...] = "quicksort", "stable"

selections: SelectionCache[tuple[str, int], Algorithm] = SelectionCache(capacity=100)


def sort(values: NDArray[Any]) -> NDArray[Any]:
    def select() -> Algorithm:
        winner = fastest({kind: functools.partial(np.sort, values, kind=kind) for kind in ALGORITHMS})
        print(f"{values.size} values of {values.dtype}: {winner}")
        return winner

    return np.sort(
        values, kind=selections.get_or_select((values.dtype.name, values.size.bit_length()), select)
    )


if __name__ == "__main__":
    for dtype in ("int8", "float32", "int8", "float32"):  # The last two find their selections made.
        sort(np.random.default_rng(0).integers(100, size=100_000).astype(dtype))
