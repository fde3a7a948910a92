"""A card of each generation, for the tests that need only a description of one."""

from typing import NamedTuple


class Card(NamedTuple):
    name: str
    processors: int
    shared_kib: int  # The most that one block can have.
    l2_mib: int
    threads_per_processor: int


CARDS = {
    75: Card("T4", 40, 64, 4, 1024),
    80: Card("A100", 108, 163, 40, 2048),
    86: Card("A10", 72, 99, 6, 1536),
    89: Card("L4", 58, 99, 48, 1536),
    90: Card("H100", 132, 227, 50, 2048),
    100: Card("B200", 148, 227, 126, 2048),
    120: Card("RTX 5090", 170, 99, 96, 1536),
}
