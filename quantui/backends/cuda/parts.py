"""Cuts a graph into runs of blocks that different devices can take. It needs no torch."""

from collections.abc import Callable, Iterator, Sequence
from itertools import groupby, pairwise
from typing import NamedTuple

from quantui.models.graph import Experts, Graph, Lookup, Node, Remember, Turns


class ExpertWeight(NamedTuple):
    experts: Experts
    hidden: int
    number: int
    part: int
    """0, 1 or 2: the gate, up or down."""

    @property
    def shape(self) -> tuple[int, int]:
        return (self.hidden, self.experts.inner) if self.part == 2 else (self.experts.inner, self.hidden)


def expert_weights(experts: Experts, hidden: int, parts: Sequence[int]) -> list[ExpertWeight]:
    return [ExpertWeight(experts, hidden, number, part) for number in range(experts.number) for part in parts]


class Part:
    """Nodes go by their numbers in the graph. What comes before the first block goes with it."""

    def __init__(self, graph: Graph, blocks: range) -> None:
        own = range(blocks.start or -1, blocks.stop)
        self.nodes = {
            number: node
            for number, node in enumerate(graph.nodes)
            if node.block in own and not isinstance(node.operation, Lookup | Turns)
        }
        read = sorted({value.node for node in self.nodes.values() for value in node.inputs} - self.nodes.keys())
        self.turns = {
            number: graph.nodes[number] for number in read if isinstance(graph.nodes[number].operation, Turns)
        }
        """They depend on positions alone, so each part works them out for itself."""
        self.given = [number for number in read if number not in self.turns]
        """The rows that it takes from the tables and from earlier parts."""
        later = {value.node for node in graph.nodes if node.block >= blocks.stop for value in node.inputs}
        self.kept = sorted(later & self.nodes.keys())
        """The rows that it leaves for later parts, or for the head."""

    def walk(self, on_block: Callable[[int], object]) -> Iterator[tuple[int, Node]]:
        """Every node that it runs, in order. `on_block` hears how many of the model's blocks are behind."""
        yield from self.turns.items()
        for block, nodes in groupby(self.nodes.items(), lambda item: item[1].block):
            yield from nodes
            if block >= 0:
                on_block(block + 1)


def block_count(graph: Graph) -> int:
    return graph.nodes[-1].block


def inseparable_runs(graph: Graph) -> list[range]:
    """The shortest runs of blocks that each hold every reader of their caches."""
    cuts = set(range(block_count(graph) + 1))
    for node in graph.nodes:
        for source in (graph.nodes[value.node] for value in node.inputs):
            if isinstance(source.operation, Remember):
                cuts -= set(range(source.block + 1, node.block + 1))
    return [range(*ends) for ends in pairwise(sorted(cuts))]
