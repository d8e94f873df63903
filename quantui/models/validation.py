"""Checks a checkpoint's headers against its config, so that a mismatch is found before any work."""

from quantui.core.errors import QuantUIError
from quantui.formats.encoding import FLOAT_TYPES, encoded_modules, encoding_of
from quantui.models.layout import BRANCHES, EMBEDDING, FINAL_NORM, HEAD, block_name
from quantui.models.spec import ModelSpec
from quantui.sources.source import Source


def check_tensors(source: Source, spec: ModelSpec) -> None:
    """But for GGUF's, encoded weights' shapes are checked as they are read. Tracing has made its own checks."""
    if not spec.like_llama:
        return
    encoding_of(source)  # Refuses a format that cannot be read.
    encoded = encoded_modules(source.tensors)
    table = (spec.vocab, spec.hidden)
    shapes: dict[str, tuple[int, ...]] = {EMBEDDING: table, FINAL_NORM: (spec.hidden,)}
    if not spec.tied or f"{HEAD}.weight" in source.tensors:
        shapes[HEAD] = table
    for index in range(spec.blocks):
        shapes |= {f"{block_name(index)}.{branch.norm}": (spec.hidden,) for branch in BRANCHES}
    shapes |= spec.linear_shapes()

    remedy = "Download the model again, or choose another copy of it."
    for module, shape in shapes.items():
        if (bias := source.tensors.get(f"{module}.bias")) and bias.shape != shape[:1]:
            raise QuantUIError(
                f"In {source.name}, {module}.bias is {list(bias.shape)} but the config says {list(shape[:1])}. {remedy}"
            )
        tensor = source.tensors.get(f"{module}.weight")
        if module in encoded and not (tensor and tensor.in_blocks and not source.changes):
            continue
        if tensor is None and module == HEAD:
            raise QuantUIError(
                f"{source.name} lacks the tensor {HEAD}.weight, so it cannot generate text. If its output head is its "
                "embedding table, set tie_word_embeddings to true in config.json. If not, choose a copy that has it."
            )
        if tensor is None:
            raise QuantUIError(f"{source.name} lacks the tensor {module}.weight. {remedy}")
        if tensor.shape != shape:
            raise QuantUIError(
                f"In {source.name}, {module}.weight is {list(tensor.shape)} but the config says {list(shape)}. {remedy}"
            )
        if not tensor.in_blocks and tensor.dtype not in FLOAT_TYPES.values():
            raise QuantUIError(
                f"In {source.name}, {module}.weight is stored as {tensor.dtype!r:.40}. "
                "Choose a bf16, fp16 or float32 copy."
            )
