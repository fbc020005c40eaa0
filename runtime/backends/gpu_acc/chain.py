"""A short run of cheap elementwise operations on floats, which chain.cl does in one launch."""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, get_args

from ...graph import Activation
from ...graph.sizes import example, same
from .launch import Launch
from .programs import Program, enum_macros, type_macros
from .views import FLOAT, View, walk

Op = Literal["Add", "Sub", "SubFrom", "Mul", "Activate"]

_OPS: tuple[Op, ...] = get_args(Op)
_MAX_LINKS = 3
_FEW_ELEMENTS = 1 << 17
_SWAPPED: dict[Op, Op] = {"Add": "Add", "Mul": "Mul", "Sub": "SubFrom", "SubFrom": "Sub"}


class Link(NamedTuple):
    """One operation on the running value, with its other operand or its activation function."""

    op: Op
    operand: View | Activation


@dataclass(frozen=True)
class Chain:
    """out = start, put through each link in turn. Every view has the shape of `out`."""

    out: View
    start: View
    links: tuple[Link, ...] = ()

    @property
    def reads(self) -> list[View]:
        return [self.start, *(x for _, x in self.links if isinstance(x, View))]

    @property
    def fits(self) -> bool:
        """Whether the kernel can run it: it has three inputs and one activation function."""
        return len(self.reads) <= 3 and len(self._activations) <= 1

    @property
    def _activations(self) -> list[Activation]:
        return [x for _, x in self.links if isinstance(x, Activation)]

    @property
    def forms(self) -> list["Chain"]:
        """This chain, and the same with its first two operands swapped if it has two."""
        if not self.links or isinstance(other := self.links[0].operand, Activation):
            return [self]
        first = Link(_SWAPPED[self.links[0].op], self.start)
        return [self, Chain(self.out, other, (first, *self.links[1:]))]

    def launch(self) -> Launch:
        views = [self.out, *self.reads]
        quads = _in_quads(views)
        padded = [*views, None, None][:4]
        types = [view.dtype if view else FLOAT for view in padded]
        program = Program.of(
            *("strided", "chain"),
            WIDTH=4 if quads else 1,
            LINKS=_MAX_LINKS,
            CURVED=1,
            **enum_macros("LINK", _OPS),
            **type_macros(OUT=types[0], A=types[1], B=types[2], C=types[3]),
        )
        in_quads = [int(view.strides[-1] != 0) for view in quads or ()]
        path = walk(*(quads or views))
        links = [0] * (2 * _MAX_LINKS)
        for i, (op, _) in enumerate(self.links):
            takes_c = any(isinstance(x, View) for _, x in self.links[:i])
            links[2 * i : 2 * i + 2] = _OPS.index(op), int(takes_c)
        activation = next(iter(self._activations), Activation())
        how = (*in_quads, 0, 0, 0, 0)[:4], (len(self.links), *links), activation
        return Launch(program, "chain", path[0], (*padded, path, *how))


def _in_quads(views: list[View]) -> list[View] | None:
    """Return a view of each quad's first element, or None if the kernel must take one at a time.

    Along the axis that is innermost in the first view, each must be aligned or broadcast.
    """
    order = sorted(views[0].order, key=lambda axis: views[0].shape[axis] > 1)
    if not order:
        return None
    length, is_small = views[0].shape[order[-1]], example(views[0].size) < _FEW_ELEMENTS
    # Asking about a free length would split its plan in two, which a small tensor is not worth.
    if (is_small and not same(length % 4, 0)) or length % 4:
        return None
    views = [view.transposed(order) for view in views]
    if not all(view.is_aligned() or not view.strides[-1] for view in views):
        return None
    return [
        replace(x, shape=(*x.shape[:-1], length // 4), strides=(*x.strides[:-1], 4 * x.strides[-1]))
        for x in views
    ]
