"""The scheme and the size of a job's result."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace

from quantui.core.errors import QuantUIError
from quantui.core.scheme import BIT_WIDTHS, GROUP_SIZES, IntScheme
from quantui.core.units import format_size
from quantui.formats.encoding import encoded_modules, encoding_of, float_type, named_numbers, plain_tensors
from quantui.formats.gguf.description import tensor_bytes
from quantui.formats.in_gguf import describe_for_gguf
from quantui.formats.in_transformers import saved_as_mixtral
from quantui.formats.portability import planned_obstacles, runtimes_without
from quantui.formats.registry import DEFAULT_FORMAT, GGUF_BLOCK, list_widths, loadable_widths
from quantui.methods.recipe import Recipe
from quantui.models.layout import EMBEDDING, HEAD
from quantui.models.spec import ModelSpec, model_spec
from quantui.sources.source import Source

# An upper bound on a tensor's entry in the header, so that a size target is never passed.
_HEADER_ENTRY_BYTES = 140
_SHORT_ENTRY_BYTES = 120  # The same for GPTQ's and AWQ's shorter names.
_PACKED_ROWS = 32
_PACKED = ("qweight", "weight_packed")


@dataclass(frozen=True)
class Output:
    scheme: IntScheme
    """With a size target, the single width that comes nearest to it."""
    size: int
    """Of the weight files."""
    linear_budget: int | None
    """With a size target, the bytes to share among the linears."""


def plan_output(source: Source, architecture: ModelSpec, recipe: Recipe) -> Output:
    widths, shapes = usable_widths(recipe), architecture.linear_shapes()
    check_rows(recipe.format, shapes)
    if architecture.has_experts and recipe.target_size is not None:
        raise QuantUIError(
            f"{source.name} is a mixture of experts, and loaders need one width for all of its experts. "
            "Give bits in place of a target size."
        )
    size = _group_size(architecture, recipe.group_size, preferred_groups(source, recipe))
    scheme = IntScheme(recipe.bits, size, not recipe.asymmetric)
    kept = (_kept_in_gguf if recipe.format == "gguf" else _kept_bytes)(source, architecture)
    if not recipe.rounds:
        weights = sum(rows * columns for rows, columns in shapes.values())
        size = (4 if float_type(source) == "F32" else 2) * weights + _HEADER_ENTRY_BYTES * len(shapes)
        return Output(scheme, kept + size, None)
    counts, sizes = Counter(shapes.values()), {}
    for bits in widths:
        own = replace(scheme, bits=bits)
        sizes[bits] = kept + sum(count * linear_bytes(shape, own, recipe.format) for shape, count in counts.items())
    target = recipe.target_size
    if target is None:
        return Output(scheme, sizes[recipe.bits], None)
    smallest, largest = min(sizes.values()), max(sizes.values())
    if target < smallest:
        other = "" if recipe.format == DEFAULT_FORMAT else f" The {DEFAULT_FORMAT} format has narrower widths."
        raise QuantUIError(
            f"{source.name} takes {format_size(smallest)} ({smallest:,} bytes) even at {widths[0]} bits, which "
            f"is over the target of {format_size(target)}. Raise the target, or choose a smaller model.{other}"
        )
    nearest = min(sizes, key=lambda bits: abs(sizes[bits] - target))
    return Output(replace(scheme, bits=nearest), min(target, largest), target - kept if target < largest else None)


def output_notes(source: Source, recipe: Recipe, scheme: IntScheme) -> list[str]:
    """What a plan should say about the source and the format."""
    notes = []
    if source.quantized:
        notes.append(
            "The source is already quantized. If it has this scheme it is converted exactly, in much less time. "
            "Otherwise it is rounded a second time, and its float original would give a better result."
        )
    architecture, widths = model_spec(source), usable_widths(recipe) if recipe.target_size else [scheme.bits]
    schemes = [replace(scheme, bits=bits) for bits in widths if recipe.rounds]
    if architecture.structure and (left := architecture.structure.unquantized):
        kinds = ", ".join(dict.fromkeys(path.rpartition(".")[2] for path in left))
        notes.append(
            f"{len(left)} linears ({kinds}) stay in floats, for their width or the way that the model uses them."
        )
    if saved_as_mixtral(source, recipe):
        notes.append(
            "The result is saved as a Mixtral, with Granite's multipliers folded into its weights, since transformers "
            "cannot read Granite's quantized experts. Keeping the basis saves it as a Granite, which its adapters fit."
        )
    if recipe.format == "gguf":
        notes += describe_for_gguf(source, architecture).warnings
    obstacles = planned_obstacles(source, architecture, recipe, schemes)
    notes += [f"The result is not for {runtime}, since {reason}." for runtime, reason in obstacles.items()]
    if recipe.format != DEFAULT_FORMAT:
        runtimes = runtimes_without(recipe.format, obstacles)
        notes.append(f"The result is in the {recipe.format} format, for {', '.join(['QuantUI', *runtimes])}.")
    return notes


def parameter_count(source: Source, architecture: ModelSpec) -> int:
    """A packed tensor's shape counts words, so the config gives the size of each encoded weight."""
    shapes = architecture.linear_shapes() | dict.fromkeys((EMBEDDING, HEAD), (architecture.vocab, architecture.hidden))
    encoded = (shapes[module] for module in encoded_modules(source.tensors) & shapes.keys())
    return sum(map(math.prod, (*encoded, *(tensor.shape for tensor in plain_tensors(source.tensors).values()))))


def usable_widths(recipe: Recipe) -> tuple[int, ...]:
    """The widths that the recipe's format offers it. Refuses a recipe that no runtime would load."""
    format, mixed = recipe.format, recipe.target_size is not None
    if not recipe.rounds and recipe.keep_basis:
        raise QuantUIError(
            "AWQ in the float format only folds scales into the weights, which keeping the basis forbids. "
            "Let it change the basis, or choose another format."
        )
    widths = loadable_widths(format, not recipe.asymmetric, mixed)
    if len(widths) > 1 if mixed else recipe.bits in widths:
        return widths
    symmetric = loadable_widths(format, True, mixed)
    if mixed:
        wanted, remedy = (
            "mixed widths",
            "Use symmetric weights" if len(symmetric) > 1 else "Give bits in place of a target size",
        )
    else:
        wanted, remedy = f"{recipe.bits}-bit weights", f"Use {list_widths({*widths} & {*BIT_WIDTHS})}"
    kind = "asymmetric " if recipe.asymmetric and widths != symmetric else ""
    raise QuantUIError(
        f"The {format} format and its runtimes do not take {kind}{wanted}. {remedy}, or the {DEFAULT_FORMAT} format."
    )


def check_rows(format: str, shapes: Mapping[str, tuple[int, int]]) -> None:
    """GPTQ and AWQ pack along the rows too."""
    for module, (rows, _) in shapes.items():
        if format in ("gptq", "awq") and rows % _PACKED_ROWS:
            raise QuantUIError(
                f"The {format} format needs a multiple of {_PACKED_ROWS} outputs from each linear, and {module} has "
                f"{rows}. Choose the {DEFAULT_FORMAT} format."
            )


def linear_bytes(shape: tuple[int, int], scheme: IntScheme, format: str = DEFAULT_FORMAT) -> int:
    """One quantized linear on disk."""
    rows, columns = shape
    if format == "gguf":
        return tensor_bytes(rows * columns // GGUF_BLOCK * (4 * scheme.bits + (2 if scheme.symmetric else 4)))
    groups = columns // scheme.group_size
    codes, scales, zeros = (
        rows * columns * scheme.bits // 8,
        2 * rows * groups,
        4 * groups * -(-rows * scheme.bits // 32),
    )
    parts = {
        DEFAULT_FORMAT: [codes, scales, 16] if scheme.symmetric else [codes, scales, 16, zeros],
        "gptq": [codes, scales, zeros, 4 * columns],
        "awq": [codes, scales, zeros],
        # fp16 has room for a scale's 7 significant bits and a code's 4.
        "float": [rows * columns * (2 if scheme.bits <= 4 else 4)],
    }[format]
    return sum(parts) + len(parts) * (_SHORT_ENTRY_BYTES if format in ("gptq", "awq") else _HEADER_ENTRY_BYTES)


def _kept_bytes(source: Source, architecture: ModelSpec) -> int:
    """Everything but the linears in the blocks."""
    linears = architecture.linear_shapes()
    replaced = {f"{module}.weight" for module in linears} | architecture.unfused.keys()
    sizes = [tensor.nbytes for name, tensor in plain_tensors(source.tensors).items() if name not in replaced]
    for module in encoded_modules(source.tensors) - linears.keys():  # These are saved as floats, exactly.
        sizes.append(
            4 * (architecture.vocab * architecture.hidden if module in (EMBEDDING, HEAD) else _count(source, module))
        )
    return sum(sizes) + len(sizes) * _HEADER_ENTRY_BYTES


def _count(source: Source, module: str) -> int:
    """The weights of an encoded module that the config does not describe. Packed ones are taken to be 4-bit."""
    if stored := source.tensors.get(f"{module}.weight"):
        return math.prod(stored.shape)
    return 2 * sum(source.tensors[name].nbytes for leaf in _PACKED if (name := f"{module}.{leaf}") in source.tensors)


def _kept_in_gguf(source: Source, architecture: ModelSpec) -> int:
    description = describe_for_gguf(source, architecture)
    tables = {name.rpartition(".")[0] for name in source.tensors} & {EMBEDDING, HEAD}
    table = linear_bytes((architecture.vocab, architecture.hidden), IntScheme(8, GGUF_BLOCK), "gguf")
    shapes = (tensor.shape for name, tensor in source.tensors.items() if name in description.tensors)
    vectors = sum(tensor_bytes(4 * math.prod(shape)) for shape in shapes if len(shape) == 1)
    return description.nbytes + len(tables) * table + vectors


def preferred_groups(source: Source, recipe: Recipe) -> set[int]:
    """GGUF stores a scale for each block anyway, and a quantized source can be kept exactly only in its own groups."""
    encoding, settings = encoding_of(source)
    return {GGUF_BLOCK} if "gguf" in (recipe.format, encoding) else named_numbers(settings, "group_size")


def _group_size(architecture: ModelSpec, asked: int | None, preferred: set[int]) -> int:
    widths = {name: columns for name, (_, columns) in architecture.linear_shapes().items()}
    usable = [size for size in GROUP_SIZES if all(width % size == 0 for width in widths.values())]
    size = asked or min(preferred & {*usable}, default=max(usable, default=min(GROUP_SIZES)))
    if size not in usable:
        layers = ", ".join(
            {f"{name.rpartition('.')[2]} ({width})": 0 for name, width in widths.items() if width % size}
        )
        remedy = f"Use groups of {' or '.join(map(str, usable))}." if usable else "Choose another model: no size does."
        raise QuantUIError(f"Groups of {size} do not divide the input width of {layers}. {remedy}")
    return size
