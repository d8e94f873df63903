"""The scheme and the size of a job's result."""

from dataclasses import dataclass, replace

from quantui.checkpoint.source import Source
from quantui.errors import QuantUIError
from quantui.families.architecture import Architecture
from quantui.recipe import Recipe
from quantui.scheme import GROUP_SIZES, STORED_WIDTHS, Scheme
from quantui.units import format_size

# An upper bound on a tensor's entry in the header, so that a size target is never passed.
_HEADER_ENTRY_BYTES = 140


@dataclass(frozen=True)
class Output:
    scheme: Scheme
    """With a size target, the single width that comes nearest to it."""
    size: int
    """Of the weight files."""
    linear_budget: int | None
    """With a size target, the bytes to share among the linears."""


def plan_output(source: Source, architecture: Architecture, recipe: Recipe) -> Output:
    scheme = Scheme(recipe.bits, _group_size(architecture, recipe.group_size), not recipe.asymmetric)
    shapes = architecture.linear_shapes()
    kept = sum(
        tensor.nbytes + _HEADER_ENTRY_BYTES
        for name, tensor in source.tensors.items()
        if name.removesuffix(".weight") not in shapes
    )
    sizes = {
        bits: kept + sum(linear_bytes(shape, replace(scheme, bits=bits)) for shape in shapes.values())
        for bits in STORED_WIDTHS
    }
    target = recipe.target_size
    if target is None:
        return Output(scheme, sizes[recipe.bits], None)
    smallest, largest = min(sizes.values()), max(sizes.values())
    if target < smallest:
        raise QuantUIError(
            f"{source.name} takes {format_size(smallest)} ({smallest:,} bytes) even at {STORED_WIDTHS[0]} bits, which "
            f"is over the target of {format_size(target)}. Raise the target, or choose a smaller model."
        )
    nearest = min(sizes, key=lambda bits: abs(sizes[bits] - target))
    return Output(replace(scheme, bits=nearest), min(target, largest), target - kept if target < largest else None)


def linear_bytes(shape: tuple[int, int], scheme: Scheme) -> int:
    """One quantized linear on disk: its codes, 16-bit scales, shape and any zero points."""
    rows, columns = shape
    groups = columns // scheme.group_size
    parts = [rows * columns * scheme.bits // 8, 2 * rows * groups, 16]
    if not scheme.symmetric:
        parts.append(4 * groups * -(-rows * scheme.bits // 32))
    return sum(parts) + len(parts) * _HEADER_ENTRY_BYTES


def _group_size(architecture: Architecture, asked: int | None) -> int:
    widths = {name: columns for name, (_, columns) in architecture.block_shapes().items()}
    usable = [size for size in GROUP_SIZES if all(width % size == 0 for width in widths.values())]
    size = asked or max(usable, default=min(GROUP_SIZES))
    if size not in usable:
        layers = ", ".join(f"{name.rpartition('.')[2]} ({width})" for name, width in widths.items() if width % size)
        remedy = f"Use groups of {' or '.join(map(str, usable))}." if usable else "Choose another model: no size does."
        raise QuantUIError(f"Groups of {size} do not divide the input width of {layers}. {remedy}")
    return size
