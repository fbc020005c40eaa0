"""Saves launches: joins elementwise chains to one another, and to the product before them.

It works on views rather than on the graph, so a Transpose or Reshape in between is no obstacle.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace

from ...graph import Activation
from .builder import Step
from .chain import Chain, Link
from .launch import Launch
from .product import Product
from .views import FLOAT, Block, View


def fuse(steps: Sequence[Step], outputs: Iterable[Block]) -> list[Step | None]:
    """Return the steps, with None in the place of each that is unread or that another took over.

    A chain that joins a product runs in the product's place. Two chains run in the later one's.
    """
    readers, fused = Counter(outputs), list[Step | None](steps)
    for index, each in reversed(list(enumerate(steps))):
        if isinstance(each, Chain) and not readers[each.out.block]:
            fused[index] = None
        else:
            readers.update(_reads(each))
    written_at: dict[Block, int] = {}
    for index, step in [(index, step) for index, step in enumerate(fused) if step]:
        for chain in step.forms if isinstance(step, Chain) else ():
            at = written_at.get(chain.start.block)
            if at is None or readers[chain.start.block] != 1:
                continue
            before = fused[at]
            ready = all(written_at.get(view.block, -1) < at for view in chain.reads[1:])
            if isinstance(before, Product) and ready and (product := _finished_by(before, chain)):
                fused[at], fused[index], index = product, None, at
                break
            if isinstance(before, Chain) and (joined := _joined(before, chain)):
                fused[at], fused[index] = None, joined
                break
        for block in _may_write(step):
            written_at[block] = index
    return fused


def _reads(step: Step) -> list[Block]:
    """The blocks that a step may read. A plain launch does not say which, so all count."""
    return step.blocks if isinstance(step, Launch) else [view.block for view in step.reads]


def _may_write(step: Step) -> list[Block]:
    blocks = step.blocks if isinstance(step, Launch) else [step.out.block]
    if isinstance(step, Product) and step.norm:
        blocks += [view.block for view in step.norm.kept if view]
    return [block for block in blocks if block.allocation is None]


def _joined(first: Chain, second: Chain) -> Chain | None:
    joined = Chain(second.out, first.start, (*first.links, *second.links))
    return joined if second.start == first.out and joined.fits else None


def _finished_by(product: Product, chain: Chain) -> Product | None:
    """Return the product with the whole chain as its epilogue, if it can be one."""
    out, order = product.out, chain.start.order

    def as_matrix(view: View) -> View | None:
        return view.transposed(order).reshaped(out.shape) if view.size == out.size else None

    def is_like_out(view: View | None) -> bool:
        return bool(view and view.dtype == out.dtype and view.is_aligned(product.precision.lanes))

    start, result = as_matrix(chain.start), as_matrix(chain.out)
    whole = start and start.is_dense and out.is_dense and out.shape[:2] == (1, 1)
    if chain.start.block is not out.block:
        return None
    if not (chain.links and whole and result and is_like_out(result)):
        return None
    for link in chain.links:
        operand = as_matrix(link.operand) if isinstance(link.operand, View) else None
        match link:
            case _ if product.activation != Activation():
                return None
            case Link("Activate", Activation() as activation):
                product = replace(product, activation=activation)
            case Link("Add", _) if not product.residual and is_like_out(operand):
                product = replace(product, residual=operand)
            case Link("Mul", _) if not (product.residual or product.gain) and _by_column(operand):
                product = replace(product, gain=operand)
            case _:
                return None
    return replace(product, out=result)


def _by_column(view: View | None) -> bool:
    """Whether a matrix is one row of float32, repeated."""
    if view is None or view.dtype != FLOAT:
        return False
    return view.is_aligned() and (view.shape[2] == 1 or not view.strides[2])
