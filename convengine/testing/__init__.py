"""The conformance kit, for our backends and anyone's. docs/backends.md shows it in a pytest suite."""

from convengine.ir.precision import tolerance
from convengine.testing.conformance import assert_conforms, check_problem
from convengine.testing.problems import problems

__all__ = ["assert_conforms", "check_problem", "problems", "tolerance"]
