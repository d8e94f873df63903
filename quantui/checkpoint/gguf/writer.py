"""Writes a GGUF file. Its header must come first, so tensors wait on disk until all of them are known."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

import gguf
import numpy as np
import torch
from torch import Tensor

from quantui.checkpoint.dtypes import DTYPES
from quantui.checkpoint.gguf import blocks
from quantui.checkpoint.gguf.description import Description
from quantui.checkpoint.gguf.header import SUFFIX
from quantui.checkpoint.gguf.modelfile import MODELFILE, go_template, modelfile
from quantui.checkpoint.gguf.names import is_interleaved, to_gguf_name
from quantui.checkpoint.reader import Checkpoint
from quantui.checkpoint.writer import require_finite, write_json
from quantui.weights import QuantizedWeight

_CHUNK_ELEMENTS = 1 << 22
_TABLES = ("token_embd.weight", "output.weight")
_FLOAT_KINDS = {DTYPES[kind]: kind for kind in ("BF16", "F16", "F32")}


class GgufModel:
    def __init__(
        self, folder: Path, checkpoint: Checkpoint, description: Description, warn: Callable[[str], None]
    ) -> None:
        self._folder, self._source, self._description, self._warn = folder, checkpoint.source, description, warn
        tokenizer, adds_bos = checkpoint.tokenizer(), description.keys["tokenizer.ggml.add_bos_token"]
        self._template = go_template(tokenizer, adds_bos) if tokenizer.chat_template else None
        if tokenizer.chat_template and not self._template:
            warn(f"The chat template has no simple form for Ollama, so the {MODELFILE} may need a TEMPLATE from you.")
        self._writer = gguf.GGUFWriter(None, description.architecture)
        self._parts: list[Path] = []
        self._linear_kinds = Counter[str]()
        self._widenings: set[str] = set()
        if description.rope_factors:
            self._spool("rope_freqs.weight", "F32", [torch.tensor(description.rope_factors)])

    def add(self, tensors: Mapping[str, QuantizedWeight | Tensor]) -> None:
        """The linears must come before the tables, which are rounded only beside quantized linears."""
        for name, tensor in tensors.items():
            stored = to_gguf_name(name)
            if stored is None or name not in self._description.tensors:
                # Old checkpoints hold RoPE's frequencies, and biases of zero on linears that have none.
                if isinstance(tensor, QuantizedWeight) or (tensor.any() and not name.endswith(".inv_freq")):
                    self._warn(f"{name} is left out, since the model does not use it and GGUF has no place for it.")
            elif isinstance(tensor, Tensor) and stored in _TABLES and self._linear_kinds.keys() - _FLOAT_KINDS.values():
                chunks = tensor.split(max(1, _CHUNK_ELEMENTS // tensor.shape[1]))
                self._spool(stored, "Q8_0", (_round_rows(name, rows) for rows in chunks))
            else:
                kind, rows = self._encode(name, tensor)
                if is_interleaved(name, self._description.architecture):
                    rows = blocks.interleave(rows, self._description.head_size)
                self._spool(stored, kind, [rows])
                if len(tensor.shape) == 2 and stored not in _TABLES:
                    self._linear_kinds[kind] += 1

    def finish(self) -> None:
        writer, kind = self._writer, self._linear_kinds.most_common(1)[0][0]
        stem = re.sub(r"[^\w.-]+", "-", Path(self._source.name).name.removesuffix(SUFFIX))[:60].strip(".-") or "model"
        path = self._folder / f"{stem}-{kind}{SUFFIX}"
        writer.add_name(stem)
        writer.add_file_type(gguf.LlamaFileType["ALL_F32" if kind == "F32" else f"MOSTLY_{kind}"])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        for key, value in self._description.keys.items():
            writer.add_key_value(
                key, value, gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
            )
        try:
            writer.write_header_to_file(path)
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
            for part in self._parts:
                writer.write_tensor_data(np.memmap(part, mode="r"))
                part.unlink()
        finally:
            writer.close()
        text = modelfile(path.name, self._template, self._description.keys)
        (self._folder / MODELFILE).write_text(text, encoding="utf-8")
        write_json(self._folder / "config.json", self._source.float_config())
        if self._widenings:
            self._warn(f"To keep them exact, GGUF takes more room for weights of {'; '.join(sorted(self._widenings))}.")

    def _encode(self, name: str, tensor: QuantizedWeight | Tensor) -> tuple[str, Tensor]:
        if isinstance(tensor, QuantizedWeight):
            require_finite(name, tensor.scales)
            kind, rows = blocks.encode(name.removesuffix(".weight"), tensor)
            if not kind.startswith(f"Q{tensor.scheme.bits}"):
                self._widenings.add(f"{tensor.scheme.bits} bits (as {kind})")
            return kind, rows
        require_finite(name, tensor)
        tensor = tensor.float() if tensor.ndim == 1 else tensor  # llama.cpp takes norms and biases in no other type.
        return _FLOAT_KINDS[tensor.dtype], tensor

    def _spool(self, name: str, kind: str, chunks: Iterable[Tensor]) -> None:
        part, rows = self._folder / f"{len(self._parts)}.part", 0
        with part.open("wb") as file:
            for chunk in chunks:
                data = chunk.cpu().contiguous().view(torch.uint8).numpy()
                file.write(data.data)
                rows += len(data)
        shape, dtype = (rows, *data.shape[1:]), gguf.GGMLQuantizationType[kind]
        self._writer.add_tensor_info(name, shape, data.dtype, part.stat().st_size, dtype)
        self._parts.append(part)


def _round_rows(name: str, rows: Tensor) -> Tensor:
    require_finite(name, rows)
    return torch.from_numpy(gguf.quantize(rows.float().numpy(), gguf.GGMLQuantizationType.Q8_0))
