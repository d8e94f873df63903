"""Where Llama and the families like it keep their parts."""

from dataclasses import dataclass

from quantui.models.graph import GATED_PARTS

EMBEDDING = "model.embed_tokens"
FINAL_NORM = "model.norm"
HEAD = "lm_head"


def block_name(index: int) -> str:
    return f"model.layers.{index}"


@dataclass(frozen=True)
class Branch:
    """One residual branch of a block: `x + out_proj(mix(in_projs(norm(x))))`. Names are relative to the block."""

    module: str
    norm: str
    in_projs: tuple[str, ...]
    out_proj: str

    @property
    def linears(self) -> tuple[str, ...]:
        return (*self.in_projs, self.out_proj)


ATTENTION = Branch(
    "self_attn", "input_layernorm", ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"), "self_attn.o_proj"
)
MLP = Branch("mlp", "post_attention_layernorm", ("mlp.gate_proj", "mlp.up_proj"), "mlp.down_proj")
BRANCHES = (ATTENTION, MLP)


@dataclass(frozen=True)
class Mixture:
    """The names that a mixture of experts has on disk. In memory, transformers fuses its experts."""

    module: str = MLP.module
    parts: tuple[str, ...] = GATED_PARTS

    def router(self, block: int) -> str:
        return f"{block_name(block)}.{self.module}.gate"

    def expert(self, block: int, number: int) -> list[str]:
        return [f"{block_name(block)}.{self.module}.experts.{number}.{part}" for part in self.parts]

    def shared_expert(self, block: int) -> list[str]:
        return [f"{block_name(block)}.{self.module}.shared_expert.{part}" for part in self.parts]


@dataclass(frozen=True)
class Experts:
    names: Mixture
    blocks: frozenset[int]
    """The blocks that have experts in place of a plain MLP."""
    count: int
    per_token: int
    width: int
    shared_width: int
    """Of the expert that every token takes; 0 if there is none."""
