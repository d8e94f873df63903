"""How a model's folder says that its replies are drawn and ended, read as transformers reads it. Free of torch."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, NonNegativeInt, ValidationError

from quantui.core.errors import QuantUIError
from quantui.sources.headers import read_json_object

FILE = "generation_config.json"
_LONGEST_REPLY = 1 << 24
_TEXT_CONFIGS = ("decoder", "generator", "text_config")
_SAMPLING = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
# What `generate` takes for these when it samples. Older versions left them out of the file for that reason.
_IMPLIED = {"temperature": 1.0, "top_p": 1.0, "top_k": 50}
# These change what `generate` writes too, unless they have this value.
_UNSUPPORTED = {
    "num_beams": 1,
    "guidance_scale": 1,
    "penalty_alpha": 0,
    "top_h": 1,
    "encoder_repetition_penalty": 1,
    "encoder_no_repeat_ngram_size": 0,
    "token_healing": False,
    "dola_layers": None,
    "force_words_ids": None,
    "watermarking_config": None,
}

_Listed = BeforeValidator(lambda value: value if isinstance(value, list) else [value])
_Share = Annotated[float, Field(ge=0, le=1)]
_Tokens = Annotated[list[NonNegativeInt], Field(min_length=1)]


class GenerationConfig(BaseModel):
    """The settings under transformers' names. None is one that the model does not state."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    eos_token_id: Annotated[list[int], _Listed] = []
    """Every end token that either config names, each once. The tokenizer may name one more."""
    stop_strings: Annotated[list[str], _Listed] = []
    do_sample: bool | None = None
    temperature: float | None = Field(None, ge=0, le=100)
    top_p: _Share | None = None
    top_k: int | None = Field(None, lt=2**31)
    min_p: _Share | None = None
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    max_new_tokens: NonNegativeInt | None = None
    typical_p: _Share | None = None
    epsilon_cutoff: _Share | None = None
    eta_cutoff: _Share | None = None
    min_length: int | None = None
    min_new_tokens: int | None = None
    no_repeat_ngram_size: NonNegativeInt | None = None
    suppress_tokens: list[int] = []
    begin_suppress_tokens: list[int] = []
    bad_words_ids: list[_Tokens] = []
    sequence_bias: list[tuple[_Tokens, float]] = []
    forced_bos_token_id: NonNegativeInt | None = None
    forced_eos_token_id: Annotated[list[NonNegativeInt], _Listed] = []
    exponential_decay_length_penalty: tuple[int, float] | None = None
    unsupported: list[str] = []
    """The names of its other settings that would change a reply."""

    @property
    def sampling(self) -> dict[str, Any]:
        """The defaults that follow, under the names of `Sampling`. A model that does not sample has temperature 0."""
        stated = self.model_dump(include=set(_SAMPLING), exclude_none=True)
        settings = (_IMPLIED if self.do_sample else {}) | stated
        if self.do_sample is False or self.top_p == 0:
            settings["temperature"] = 0.0
        if self.top_p == 0:
            del settings["top_p"]
        if "top_k" in settings:
            settings["top_k"] = max(settings["top_k"], 0)
        return settings | ({"max_tokens": min(self.max_new_tokens, _LONGEST_REPLY)} if self.max_new_tokens else {})

    def check_vocabulary(self, size: int) -> None:
        """Of the tokens that are forced or biased. One that is only suppressed or awaited may lie anywhere."""
        sequences = [*self.bad_words_ids, *(ids for ids, _ in self.sequence_bias), self.forced_eos_token_id]
        if (last := max([self.forced_bos_token_id or 0, *(token for ids in sequences for token in ids)])) >= size:
            raise QuantUIError(
                f"The model's generation settings name the token {last}, but its vocabulary has only {size:,}. "
                f"Mend them in its {FILE}."
            )


def read_generation_config(folder: Path, config: Mapping[str, Any]) -> GenerationConfig:
    """`config` is the content of config.json, whose settings count only in a folder from before the other file."""
    nested = (config[name] for name in _TEXT_CONFIGS if isinstance(config.get(name), dict))
    text_config: dict[str, Any] = next(nested, {})
    own_file = (folder / FILE).is_file()
    stated = _given(read_json_object(folder / FILE)) if own_file else _chosen(text_config) | _chosen(config)
    named = (layer.get("eos_token_id") for layer in (stated, config, text_config))
    ends = [token for ids in named for token in (ids if isinstance(ids, list) else [ids]) if token is not None]
    unsupported = [name for name, neutral in _UNSUPPORTED.items() if stated.get(name, neutral) != neutral]
    try:
        read = GenerationConfig.model_validate(stated | {"eos_token_id": ends, "unsupported": unsupported})
    except ValidationError as error:
        fault = error.errors()[0]
        raise QuantUIError(
            f"The {fault['loc'][0]} settings of the model are malformed ({fault['msg']}, not {fault['input']!r:.40}). "
            f"Mend them in its {FILE if own_file else 'config.json'}."
        ) from error
    return read.model_copy(update={"eos_token_id": [token for token in dict.fromkeys(read.eos_token_id) if token >= 0]})


def _given(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if value is not None}


def _chosen(config: Mapping[str, Any]) -> dict[str, Any]:
    """Older versions wrote out every default, down to those of beam search. Nobody chose these."""
    defaults = _IMPLIED | {"do_sample": False, "repetition_penalty": 1.0} if "length_penalty" in config else {}
    return {name: value for name, value in _given(config).items() if value != defaults.get(name)}
