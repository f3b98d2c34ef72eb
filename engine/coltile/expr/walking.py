"""Walk an expression without recursion: the sum of a thousand columns is a thousand levels deep."""

from collections.abc import Sequence
from typing import Protocol, Self, TypeVar


class _HasArgs(Protocol):
    @property
    def args(self) -> Sequence[Self]: ...


Node = TypeVar("Node", bound=_HasArgs)


def operands_first(root: Node) -> list[tuple[Node, tuple[int, ...]]]:
    """Each node once, after its operands, with their places in the list. The root is last."""
    order: list[tuple[Node, tuple[int, ...]]] = []
    places: dict[int, int] = {}
    stack = [root]
    while stack:
        if waiting := [arg for arg in stack[-1].args if id(arg) not in places]:
            stack += reversed(waiting)
        elif id(node := stack.pop()) not in places:
            places[id(node)] = len(order)
            order.append((node, tuple(places[id(arg)] for arg in node.args)))
    return order
