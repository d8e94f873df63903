"""Gives each node of a graph its rows in a pass's working memory, which later nodes reuse."""

from collections import defaultdict

from quantui.backends.operations import Rows
from quantui.models.graph import Convolve, Gate, Graph, Linear, Norm, Recur, Remember, Rotate, Scale, Sum, Value

_CACHE_LINE_FLOATS = 16


class Workspace:
    """Only nodes of one width share memory, so a token's rows never overlap another's."""

    def __init__(self, graph: Graph) -> None:
        nodes = self._nodes = graph.nodes
        self.floats = 0
        """For each token."""
        self.with_next = self._runs_of_linears()
        self._starts: list[int] = []
        last_reader = {value.node: index for index, node in enumerate(nodes) for value in node.inputs}
        free, finished = defaultdict[int, list[int]](list), set[int]()
        for index, (operation, inputs, width, _) in enumerate(nodes):
            finished |= {value.node for value in inputs if last_reader[value.node] == index}
            over = (
                inputs[isinstance(operation, Gate)]
                if isinstance(operation, Norm | Scale | Sum | Gate | Rotate)
                else None
            )
            if over and over.node in finished and nodes[over.node].width == width:
                finished.remove(over.node)
                self._starts.append(self._starts[over.node])
            elif free[width]:
                self._starts.append(free[width].pop())
            else:
                self._starts.append(self.floats)
                self.floats += _stride(width)
            while finished and not self.with_next[index]:
                done = finished.pop()
                free[nodes[done].width].append(self._starts[done])
        keeping = (at for at, node in enumerate(nodes) if isinstance(node.operation, Remember | Convolve | Recur))
        self.narrowing = max(keeping, default=-1) + 1
        """The first node that only the tokens with outputs need."""
        self.carried = [self.whole(node) for node, last in last_reader.items() if node < self.narrowing <= last]

    def rows(self, value: Value) -> Rows:
        return Rows(self._starts[value.node], _stride(self._nodes[value.node].width), value.offset, value.width)

    def whole(self, node: int) -> Rows:
        return self.rows(Value(node, 0, self._nodes[node].width))

    def _runs_of_linears(self) -> list[bool]:
        """Whether each node is a linear that runs together with the next."""
        found, first = [False] * len(self._nodes), 0
        for index, (before, node) in enumerate(zip(self._nodes, self._nodes[1:], strict=False)):
            both = isinstance(before.operation, Linear) and isinstance(node.operation, Linear)
            found[index] = both and node.inputs[0].node < first
            first = first if found[index] else index + 1
        return found


def _stride(width: int) -> int:
    """Rows a power of two apart would all compete for the same few cache lines."""
    return (-(-width // _CACHE_LINE_FLOATS) | 1) * _CACHE_LINE_FLOATS
