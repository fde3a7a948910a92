"""The parts in C. Each is optional: without a compiler the install still works, and `doctor` says so."""

from setuptools import Extension, setup

setup(
    ext_modules=[
        Extension("convengine._warm", ["convengine/_warm.c"], optional=True, py_limited_api=True),
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
