"""The conformance kit, for our backends and anyone's. docs/backends.md shows it in a pytest suite."""

from convengine.ir.precision import tolerance
from convengine.testing.conformance import assert_conforms, check_problem
from convengine.testing.graphs import assert_nodes_conform
from convengine.testing.problems import problems, quantized_problems

__all__ = [
    "assert_conforms",
    "assert_nodes_conform",
    "check_problem",
    "problems",
    "quantized_problems",
    "tolerance",
]
