"""The fields of OpenAI, vLLM, llama.cpp, Ollama and their kin. Any that changes the answer is obeyed or refused."""

from collections.abc import Collection, Mapping
from typing import Any

from quantui.server.errors import ApiError, unsupported

# Objects whose fields mean what they would in the body itself.
_NESTED = ("options", "extra_body", "sampling_params")
_OTHER_NAMES = {
    **dict.fromkeys(("n_predict", "num_predict", "max_new_tokens", "max_output_tokens"), "max_tokens"),
    **dict.fromkeys(("stop_sequences", "stopping_strings"), "stop"),
    **dict.fromkeys(("thinking_budget", "thinking_token_budget", "thinking_budget_tokens"), "reasoning_budget"),
    **dict.fromkeys(("reasoning_budget_tokens", "max_thinking_tokens"), "reasoning_budget"),
    "min_new_tokens": "min_tokens",
    "repeat_penalty": "repetition_penalty",
    "random_seed": "seed",
    "n_cmpl": "n",
    "template_vars": "chat_template_kwargs",
}

_EMPTY: tuple[object, ...] = (False, "", [], {})  # False equals 0, too.
_OFF = (*_EMPTY, -1)


def _fields(names: str, *neutral: object) -> dict[str, tuple[object, ...]]:
    return dict.fromkeys(names.split(), neutral)


# Each with the values that ask for nothing. A route that has a field of the name obeys it instead.
_REFUSED = {
    # Tools, and other input or output than text and pictures.
    **_fields("tools functions audio moderation images image_data multi_modal_data prompt_embeds", *_EMPTY),
    **_fields("tool_choice function_call", "none", "auto"),
    **_fields("web_search_options"),
    **_fields("modalities", ["text"], []),
    # What only a server that keeps state, or acts for its client, could do.
    **_fields("previous_response_id conversation background context_management", *_EMPTY),
    **_fields("mcp_servers container compaction thread resumption", *_EMPTY),
    # Constraints.
    **_fields("guided_decoding structural_tag stop_regex guided_whitespace_pattern", *_EMPTY),
    **_fields("grammar_lazy grammar_triggers output_config", *_EMPTY),
    **_fields("allowed_token_ids bad_words bad_words_ids banned_strings banned_tokens suppress_tokens", *_EMPTY),
    # The prompt.
    **_fields("messages input prompt system instructions suffix negative_prompt", *_EMPTY),
    **_fields("input_prefix input_suffix input_extra", *_EMPTY),
    **_fields("chat_template template raw context chat_template_kwargs documents echo", *_EMPTY),
    **_fields("continue_final_message generation_prompt", *_EMPTY),
    **_fields("truncate_prompt_tokens truncate", *_EMPTY),
    **_fields("truncation", "disabled"),
    # Reasoning.
    **_fields("reasoning thinking enable_thinking", {}),
    **_fields("think", {}, False),
    **_fields("reasoning_effort", "none"),
    **_fields("reasoning_budget", -1),
    **_fields("reasoning_format", "none", "auto"),
    **_fields("include_reasoning separate_reasoning stream_reasoning", True),
    **_fields("verbosity", "medium"),
    # Other ways to draw a token.
    **_fields("best_of num_beams length_penalty guidance_scale encoder_repetition_penalty", 1),
    **_fields("typical_p typical typ_p tfs tfs_z", 1),
    **_fields("use_beam_search mirostat mirostat_mode dynatemp_range dynamic_temperature smoothing_factor", *_EMPTY),
    **_fields("dry_multiplier xtc_probability top_a epsilon_cutoff eta_cutoff penalty_alpha", *_EMPTY),
    **_fields("no_repeat_ngram_size token_healing samplers sampler_order repetition_detection", *_EMPTY),
    **_fields("logits_processors custom_logit_processor vllm_xargs lora lora_path ban_eos_token", *_EMPTY),
    **_fields("top_n_sigma n_indent t_max_predict_ms max_time min_length", *_OFF),
    **_fields("adaptive_target", -1),
    **_fields("min_keep", 0, 1),
    # What the answer holds.
    **_fields("skip_special_tokens detokenize", True),
    **_fields("include_stop_str_in_output no_stop_trim logprobs top_logprobs n_probs post_sampling_probs", *_EMPTY),
    **_fields("return_tokens_as_token_ids return_token_ids return_tokens logprob_token_ids response_fields", *_EMPTY),
    **_fields("prompt_logprobs"),
}
_REFUSED_IN_A_MESSAGE = ("function_call", "audio", "images", "tools", "prefix", "partial")
_REMEDIES = {
    **dict.fromkeys(("functions", "function_call"), "Use tools, tool_choice and tool_calls."),
    **dict.fromkeys(
        ("previous_response_id", "conversation"),
        "It stores no responses, so send the whole conversation as input, with the earlier output items in it.",
    ),
    "images": "Send each as an image_url part of a message's content.",
    **dict.fromkeys(("prefix", "partial"), "Use continue_final_message."),
    "system": "Send a system message to /v1/chat/completions.",
    "prompt_logprobs": "Use echo and logprobs on /v1/completions.",
}


def in_our_terms(body: Mapping[str, Any], obeyed: Collection[str]) -> dict[str, Any]:
    """The body under the names of the `obeyed` fields, without nulls. Unknown fields are harmless, and stay."""
    given: dict[str, Any] = {}
    for layer in (*(body[name] for name in _NESTED if isinstance(body.get(name), dict)), body):
        stated = {name: _whole_if_it_is(value) for name, value in layer.items() if value is not None}
        given |= {ours: stated[theirs] for theirs, ours in _OTHER_NAMES.items() if theirs in stated} | stated
    if given.get("logit_bias") == []:
        del given["logit_bias"]
    if given.get("seed") == -1:
        del given["seed"]
    if given.get("do_sample") is False:
        given["temperature"] = 0
    for name, neutral in (_REFUSED | _refused_beside(given, obeyed)).items():
        if name in given and name not in obeyed and given[name] not in neutral:
            raise _unsupported(as_sent(name, body), as_sent(name, body))
    return given


def as_sent(ours: str, body: Mapping[str, Any]) -> str:
    """The client's name for a field."""
    theirs = (name for name, meant in _OTHER_NAMES.items() if meant == ours and body.get(name) is not None)
    return ours if body.get(ours) is not None else next(theirs, ours)


def refuse_in_messages(messages: list[Any]) -> None:
    for message in messages:
        for name in _REFUSED_IN_A_MESSAGE:
            if isinstance(message, dict) and message.get(name):
                raise _unsupported(name, "messages", " in a message")


def _refused_beside(given: Mapping[str, Any], obeyed: Collection[str]) -> dict[str, tuple[object, ...]]:
    """Those whose neutral value depends on the route, or on another field."""
    # A chat template writes its own special tokens, and a plain prompt gets the tokenizer's.
    refused = _fields("add_special_tokens", "prompt" in obeyed)
    if given.get("tools"):
        refused |= _fields("parallel_tool_calls", True)
    if isinstance(given.get("text"), dict):  # Where the Responses API has its format.
        refused |= _fields("text", {}, {"format": {"type": "text"}})
    if given.get("repetition_penalty", 1) != 1:  # Ours has no window.
        refused |= _fields("repeat_last_n repetition_penalty_range", -1)
    return refused


def _whole_if_it_is(value: object) -> object:
    """JSON has one kind of number, and some languages write 3 as 3.0."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _unsupported(name: str, param: str, where: str = "") -> ApiError:
    return unsupported(name + where, param, _REMEDIES.get(name, "Leave it out."))
