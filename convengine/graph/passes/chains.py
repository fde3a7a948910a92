"""Joins chains of elementwise work, so that each takes one pass over memory."""

from __future__ import annotations

from collections.abc import Callable

from convengine.graph import operations as ops
from convengine.graph.nodes import Network, Node
from convengine.graph.passes.patterns import number_of
from convengine.ir.formula import Formula, Function, Term
from convengine.runtimes.graph_steps import MAX_TERMS, SOURCE_ROLES


def fuse_chains(network: Network) -> Network:
    """Each formula takes in its numbers, and the formulas of its shape that nothing else reads.

    A value with two readers has one once those are joined, so a second round can take that in too.
    """
    return network.rewritten(_rule).rewritten(_rule)


def _rule(node: Node, is_private: Callable[[Node], bool]) -> Node | None:
    if not isinstance(node.operation, ops.Pointwise):
        return None
    best = _joined(node, set()) or node
    inlined: set[Node] = set()
    for source in node.inputs:
        is_inner = isinstance(source.operation, ops.Pointwise) and source.shape == node.shape
        if is_inner and is_private(source) and (joined := _joined(node, inlined | {source})):
            best, inlined = joined, inlined | {source}
    return None if best.inputs == node.inputs else best


def _joined(node: Node, inlined: set[Node]) -> Node | None:
    """The node with the formulas of those inputs in its own, if one step can compute that."""
    reads = [each for source in node.inputs for each in (source.inputs if source in inlined else [source])]
    sources = list(dict.fromkeys(each for each in reads if number_of(each) is None))
    numbers = {source: index for index, source in enumerate(sources)}
    terms: list[Term] = []

    def value_of(each: Node) -> int:
        if each not in numbers:
            if (number := number_of(each)) is not None:
                terms.append(Term(Function.NUMBER, (), number))
                numbers[each] = len(sources) + len(terms) - 1
            elif isinstance(each.operation, ops.Pointwise):
                values = [value_of(source) for source in each.inputs]
                for term in each.operation.formula.terms:
                    values.append(len(sources) + len(terms))
                    terms.append(term._replace(arguments=tuple(values[i] for i in term.arguments)))
                numbers[each] = values[-1]
        return numbers[each]

    value_of(node)
    if not 0 < len(sources) <= len(SOURCE_ROLES) or len(terms) > MAX_TERMS:
        return None
    return node.changed(sources, formula=Formula(len(sources), tuple(terms)))
