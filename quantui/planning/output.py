"""The scheme and the size of a job's result."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from quantui.core.errors import QuantUIError
from quantui.core.scheme import BIT_WIDTHS, Scheme
from quantui.core.units import format_size
from quantui.core.weight_types import WEIGHT_TYPES
from quantui.formats.base import Format, list_widths
from quantui.formats.description import Export
from quantui.formats.encoding import encoded_modules, encoding_of, plain_tensors
from quantui.formats.gguf.mixes import WIDEST, usual_bytes
from quantui.formats.registry import DEFAULT_FORMAT, FORMATS
from quantui.methods.recipe import Recipe
from quantui.models.export import describe_model
from quantui.models.families.granite_moe import can_be_mixtral
from quantui.models.layout import EMBEDDING, HEAD
from quantui.models.registry import model_spec
from quantui.models.spec import ModelSpec
from quantui.planning.allocation import Allocation, kept_schemes, sizes_of, type_choices, under_name, width_choices
from quantui.sources.source import Source


@dataclass(frozen=True)
class Output:
    scheme: Scheme
    """With a size target, the single width that comes nearest to it."""
    size: int
    """Of the weight files."""
    allocation: Allocation | None = None
    """With a size target or a GGUF type's name, unless it has room for the widest everywhere."""
    rounds_tables: bool = False
    kept: Mapping[str, Scheme] = field(default_factory=dict)
    """The linears that stay as the source has them."""

    @property
    def linear_budget(self) -> int | None:
        return self.allocation.budget if self.allocation else None


def plan_output(source: Source, spec: ModelSpec, recipe: Recipe) -> Output:
    format, model = FORMATS[recipe.format], describe_model(source, spec)
    widths = usable_widths(recipe)
    check_rows(format, model.linears)
    if spec.has_experts and recipe.mixes_types and not format.rounds_tables:
        raise QuantUIError(
            f"{source.name} is a mixture of experts, and loaders need one width for all of its experts. "
            "Give bits in place of a target size, or choose the gguf format."
        )
    size = _group_size(source, spec, recipe)
    scheme = WEIGHT_TYPES[recipe.weight_type](recipe.bits, size, not recipe.asymmetric)
    others, kept = format.other_bytes(model), kept_schemes(model, format)
    counts = Counter((shape, kept.get(module)) for module, shape in model.linears.items())

    def size_at(bits: int) -> int:
        own = replace(scheme, bits=bits)
        return others + sum(count * format.linear_bytes(shape, held or own) for (shape, held), count in counts.items())

    if not recipe.rounds:  # The floats keep their type, and take what the floats of 8-bit or of 4-bit codes would.
        return Output(scheme, size_at(8 if model.dtype == "F32" else 4))
    if recipe.gguf_type == WIDEST:
        return Output(replace(scheme, bits=8), size_at(8), None, format.rounds_tables, kept)
    target = usual_bytes(recipe.gguf_type, model) if recipe.gguf_type else recipe.target_size
    if target is None:
        return Output(scheme, size_at(recipe.bits), None, format.rounds_tables, kept)
    nearest = replace(scheme, bits=min(widths, key=lambda bits: abs(size_at(bits) - target)))
    tables = model.tables if format.rounds_tables else {}
    choices = type_choices(model, scheme, kept) if tables else width_choices(spec, scheme, widths)
    sizes = sizes_of(under_name(choices, recipe.gguf_type), model, format)
    # What a format keeps counts the tables at 8 bits.
    fixed = others - sum(format.linear_bytes(shape, replace(scheme, bits=8)) for shape in tables.values())
    smallest, largest = (fixed + sum(end(own.values()) for own in sizes.values()) for end in (min, max))
    if target >= largest == size_at(widths[-1]):
        return Output(nearest, largest, None, format.rounds_tables, kept)
    if target < smallest:
        narrowest = "in the narrowest types that fit it" if tables else f"at {widths[0]} bits"
        other = (
            "" if tables or recipe.format == DEFAULT_FORMAT else f" The {DEFAULT_FORMAT} format has narrower widths."
        )
        raise QuantUIError(
            f"{source.name} takes {format_size(smallest)} ({smallest:,} bytes) even {narrowest}, which is over "
            f"{recipe.gguf_type or 'the target'} at {format_size(target)}. "
            f"{'Choose a larger type' if recipe.gguf_type else 'Raise the target'}, or choose a smaller model.{other}"
        )
    allocation = Allocation(target - fixed, choices, sizes, tables)
    return Output(nearest, min(target, largest), allocation, format.rounds_tables, kept)


def output_notes(source: Source, recipe: Recipe, scheme: Scheme) -> list[str]:
    """What a plan should say about the source and the format."""
    spec, widths = model_spec(source), usable_widths(recipe) if recipe.mixes_types else [scheme.bits]
    format, model = FORMATS[recipe.format], describe_model(source, spec)
    kept = kept_schemes(model, format)
    notes = ["The weights that are in MXFP4 stay as they are, whatever the size asked for."] if kept else []
    if rounds_again(source, kept):
        notes.append(
            "The source is already quantized. If it has this scheme it is converted exactly, in much less time. "
            "Otherwise it is rounded a second time, and its float original would give a better result."
        )
    schemes: list[Scheme] = [replace(scheme, bits=bits) for bits in widths if format.weight_types]
    if spec.structure and (left := spec.structure.unquantized):
        kinds = ", ".join(dict.fromkeys(path.rpartition(".")[2] for path in left))
        notes.append(
            f"{len(left)} linears ({kinds}) stay in floats, for their width or the way that the model uses them."
        )
    if saved_as_mixtral(source, recipe):
        model = replace(model, transformers_joins_experts=True, packing_faults={})
        notes.append(
            "The result is saved as a Mixtral, with Granite's multipliers folded into its weights, since transformers "
            "cannot read Granite's quantized experts. Keeping the basis saves it as a Granite, which its adapters fit."
        )
    notes += format.notes(model)
    obstacles = format.obstacles(Export(model, dict.fromkeys(model.linears, schemes[0]) if schemes else {}, {*schemes}))
    notes += [f"The result is not for {runtime}, since {reason}." for runtime, reason in obstacles.items() if reason]
    if recipe.format != DEFAULT_FORMAT:
        runtimes = [runtime for runtime, reason in obstacles.items() if not reason]
        notes.append(f"The result is in the {recipe.format} format, for {', '.join(['QuantUI', *runtimes])}.")
    return notes


def rounds_again(source: Source, kept: Mapping[str, Scheme]) -> bool:
    return source.quantized and not (kept and kept.keys() >= encoded_modules(source.tensors))


def saved_as_mixtral(source: Source, recipe: Recipe) -> bool:
    """Only where that makes transformers load it, and neither adapters nor exact values are to be kept."""
    loads = FORMATS[recipe.format].transformers_unpacks_experts and not recipe.asymmetric
    return can_be_mixtral(source.config) and loads and not (recipe.keep_basis or source.quantized)


def parameter_count(source: Source, spec: ModelSpec) -> int:
    """A packed tensor's shape counts words, so the config gives the size of each encoded weight."""
    shapes = spec.linear_shapes() | dict.fromkeys((EMBEDDING, HEAD), (spec.vocab, spec.hidden))
    encoded = (shapes[module] for module in encoded_modules(source.tensors) & shapes.keys())
    return sum(map(math.prod, (*encoded, *(tensor.shape for tensor in plain_tensors(source.tensors).values()))))


def usable_widths(recipe: Recipe) -> tuple[int, ...]:
    """The widths that the recipe's format offers it. Refuses a recipe that no runtime would load."""
    format, mixed = FORMATS[recipe.format], recipe.mixes_types
    if not recipe.rounds and recipe.keep_basis:
        raise QuantUIError(
            "AWQ in the float format only folds scales into the weights, which keeping the basis forbids. "
            "Let it change the basis, or choose another format."
        )
    takers = [
        name for name, each in FORMATS.items() if recipe.weight_type in each.weight_types or not each.weight_types
    ]
    if format.name not in takers:
        raise QuantUIError(
            f"The {format.name} format does not store {recipe.weight_type} weights. Choose {' or '.join(takers)}."
        )
    widths = format.widths(not recipe.asymmetric, mixed)
    if len(widths) > 1 if mixed else recipe.bits in widths:
        return widths
    symmetric = format.widths(True, mixed)
    if mixed:
        wanted = "mixed widths"
        remedy = "Use symmetric weights" if len(symmetric) > 1 else "Give bits in place of a target size"
    else:
        wanted, remedy = f"{recipe.bits}-bit weights", f"Use {list_widths({*widths} & {*BIT_WIDTHS})}"
    kind = "asymmetric " if recipe.asymmetric and widths != symmetric else ""
    raise QuantUIError(
        f"The {format.name} format and its runtimes do not take {kind}{wanted}. "
        f"{remedy}, or the {DEFAULT_FORMAT} format."
    )


def check_rows(format: Format, shapes: Mapping[str, tuple[int, int]]) -> None:
    for module, (rows, _) in shapes.items():
        if rows % format.row_multiple:
            raise QuantUIError(
                f"The {format.name} format needs a multiple of {format.row_multiple} outputs from each linear, "
                f"and {module} has {rows}. Choose the {DEFAULT_FORMAT} format."
            )


def choose_group_size(source: Source, recipe: Recipe, usable: list[int]) -> int:
    """The recipe's, or else the format's or a quantized source's, which is kept exactly only in its own groups."""
    stored, own = encoding_of(source).group_sizes, FORMATS[recipe.format].group_size
    largest = max(usable, default=min(WEIGHT_TYPES[recipe.weight_type].group_sizes))
    return recipe.group_size or min(({own} if own else stored) & {*usable}, default=largest)


def _group_size(source: Source, spec: ModelSpec, recipe: Recipe) -> int:
    widths = {name: columns for name, (_, columns) in spec.linear_shapes().items()}
    sizes = WEIGHT_TYPES[recipe.weight_type].group_sizes
    usable = [size for size in sizes if all(width % size == 0 for width in widths.values())]
    if (size := choose_group_size(source, recipe, usable)) not in usable:
        layers = dict.fromkeys(f"{name.rpartition('.')[2]} ({width})" for name, width in widths.items() if width % size)
        remedy = f"Use groups of {' or '.join(map(str, usable))}." if usable else "Choose another model: no size does."
        raise QuantUIError(f"Groups of {size} do not divide the input width of {', '.join(layers)}. {remedy}")
    return size
