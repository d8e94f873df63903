"""From a request to prompt tokens, or the reason that this model cannot take it."""

import logging
from bisect import bisect_left
from collections.abc import Sequence
from contextlib import suppress
from copy import copy
from dataclasses import replace
from time import perf_counter
from typing import NamedTuple, Self

from quantui.core.errors import QuantUIError, require_range
from quantui.core.front_end import remedy
from quantui.core.picture_parts import pictures_in
from quantui.core.pictures import Picture
from quantui.engine.detokenizer import TokenBytes
from quantui.engine.errors import RequestError, blaming
from quantui.engine.parsing.reply_format import OWN_TAGS, ReplyFormat
from quantui.engine.parsing.reply_parser import Phase
from quantui.engine.pictures import PictureReader
from quantui.engine.prefixes import shared_length
from quantui.engine.request import Accepted, Request
from quantui.engine.turns import EMPTY, checked_turns
from quantui.formats.reader import Checkpoint
from quantui.models.picture_tokens import without_pictures
from quantui.models.registry import running_spec
from quantui.sources.chat_template import Chat, ChatTemplate, surely_exceeds
from quantui.sources.generation_config import read_generation_config

log = logging.getLogger(__name__)


class Prompt(NamedTuple):
    tokens: list[int]
    phase: Phase | None = None
    """In which a chat's reply begins."""
    opening: int = 0
    """How many tokens come before a chat's first message, and so may begin other chats too."""
    pictures: Sequence[Picture] = ()
    """Those that its placeholders stand for."""
    seconds: float = 0
    """Spent on those, which count towards the first token."""


class Processor:
    """A loaded model's tokenizer, template and generation settings. Several threads may use it at once."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        backend: str,
        context: int,
        general_path: str = "",
        chat_template: str | None = None,
        threads: int | None = None,
    ) -> None:
        self.backend, self.context, self.general_path = backend, context, general_path
        spec = running_spec(checkpoint.source)
        self.vocab, self.steady_positions = spec.vocab, spec.steady_positions
        self.tokenizer = checkpoint.tokenizer()
        self.tokenizer.chat_template = chat_template or self.tokenizer.chat_template
        self.token_bytes = TokenBytes(self.tokenizer)
        self._template = ChatTemplate(self.tokenizer, tags=OWN_TAGS)
        self._pictures = PictureReader(checkpoint.source, self.tokenizer, chat_template is not None, threads)
        added = self.tokenizer.added_tokens_decoder
        self.special = {id_: token.content for id_, token in added.items() if token.special}
        self.config = read_generation_config(checkpoint.folder, checkpoint.config)
        self.config.check_vocabulary(self.vocab)
        self.end_tokens = {*self.config.eos_token_id, self.tokenizer.eos_token_id} - {None}
        self.reply_format = ReplyFormat(self.tokenizer, self._template, self.vocab, self.end_tokens)
        self._notice = ""
        if names := ", ".join(self.config.unsupported):
            self._notice = f"Replies may differ from transformers': the model asks for {names}, which QuantUI lacks."
            log.warning(self._notice)

    def within(self, context: int) -> Self:
        """The same, for a context that may be shorter."""
        limited = copy(self)
        limited.context = min(context, self.context)
        return limited

    def process(self, request: Request) -> tuple[Accepted, list[Prompt]]:
        sampling = request.sampling.filled({**request.defaults, **self.config.sampling})
        if request.extra:
            with blaming("logit_bias"):
                self._check_vocabulary([token for token, _ in request.extra.logit_bias])
            with blaming("stop_token_ids"):
                self._check_vocabulary(request.extra.stop_token_ids)
        param, room, notice = "messages" if request.chat else "prompt", self.context - (not request.prefill_only), ""
        with blaming(param):
            if request.chat is None:
                prompts = [Prompt(self._fitting(self._encode_text(text, room), room, param)) for text in request.texts]
            else:
                chat = self._checked(request.chat, request)
                if request.truncate:
                    chat, tokens, notice = self._encode_latest(chat, sampling.max_tokens or self.context)
                else:
                    tokens = self._fitting(self._encode_within(chat, room), room, param, self._picture_advice(chat))
                phase, pictures = self.reply_format.phase_after(chat, tokens), pictures_in(chat.messages)
                prompts = [Prompt(tokens, phase, self._opening(chat, tokens), pictures)]
            for prompt in prompts:
                self.check_tokens([*prompt.tokens, *request.continuation])
        if notice and not request.prefill_only:
            log.warning(notice)
        notice = f"{notice} {self._notice}".strip()
        return Accepted(
            self.backend, sum(len(each.tokens) for each in prompts), sampling, notice, self.general_path, self.context
        ), prompts

    def with_picture_tokens(self, prompt: Prompt) -> Prompt:
        """This is where the vision tower runs."""
        if not prompt.pictures:
            return prompt
        started = perf_counter()
        with blaming("messages"):
            tokens = self._pictures.filled(prompt.tokens, prompt.pictures)
        return prompt._replace(tokens=tokens, seconds=perf_counter() - started)

    def check_tokens(self, tokens: Sequence[int]) -> None:
        require_range("number of tokens", len(tokens), 1, self.context)
        self._check_vocabulary(without_pictures(tokens))

    def spans_rope_change(self, length: int) -> bool:
        """Such a prompt's whole length decides its RoPE frequencies, so it cannot be prefilled in chunks."""
        return length > (self.steady_positions or length)

    def _check_vocabulary(self, tokens: Sequence[int]) -> None:
        if tokens and (min(tokens) < 0 or max(tokens) >= self.vocab):
            raise QuantUIError(
                f"A token lies outside the model's vocabulary of {self.vocab:,}. Use the model's own tokenizer."
            )

    def _encode_text(self, text: str | list[int], room: int) -> list[int] | None:
        """With no template, so the special tokens in it are the caller's markup."""
        if not isinstance(text, str):
            return text
        return None if surely_exceeds(self.tokenizer, text, room) else self.tokenizer.encode(text, verbose=False)

    def _fitting(self, tokens: list[int] | None, room: int, param: str, advice: str = "") -> list[int]:
        if tokens is None or len(tokens) > room:
            longer = remedy(command="serve the model with a longer --context", page="use `quantui serve --context`")
            message = (
                f"The prompt leaves no room for a reply in the maximum context length of {self.context:,} tokens. "
                f"Shorten it, or {longer}.{advice}"
            )
            raise RequestError(message, param, "context_length_exceeded")
        return tokens

    def _encode_within(self, chat: Chat, limit: int) -> list[int] | None:
        return (self._pictures.template if pictures_in(chat.messages) else self._template).encode_within(chat, limit)

    def _picture_advice(self, chat: Chat) -> str:
        last = pictures_in(chat.messages)[-1:]
        return "".join(f" Its last picture alone takes {self._pictures.size(each):,} tokens." for each in last)

    def _encode_latest(self, chat: Chat, max_tokens: int) -> tuple[Chat, list[int], str]:
        """The system message and the latest turns that leave room for a reply, and a notice if any are left out."""
        turns, context = chat.messages, self.context
        kept = int(turns[0]["role"] == "system")
        starts = [kept, *(index for index in range(kept + 1, len(turns)) if turns[index]["role"] == "user")]

        def chat_from(start: int) -> Chat:
            return replace(chat, messages=[*turns[:kept], *turns[start:]])

        def encode_from(start: int, limit: int) -> list[int] | None:
            return self._encode_within(chat_from(start), limit)

        start, roomy = kept, context - max(1, min(max_tokens, context // 4))
        if (tokens := encode_from(start, roomy)) is None:
            start = starts[bisect_left(starts[:-1], True, key=lambda start: encode_from(start, roomy) is not None)]
            tokens = encode_from(start, context - 1)
        if tokens is None:
            mend = remedy(
                command="load the model with a longer context", page="raise Longest conversation in Chat settings"
            )
            raise QuantUIError(
                f"The prompt is too long for the context of {context:,} tokens. Shorten it, or {mend}."
                + self._picture_advice(chat_from(start))
            )
        if not tokens:
            raise QuantUIError(EMPTY)
        notice = f"The chat outgrew the context of {context:,} tokens. Early messages left out: {start - kept}."
        return chat_from(start), tokens, notice if start > kept else ""

    def _checked(self, chat: Chat, request: Request) -> Chat:
        turns = checked_turns(chat.messages)
        with blaming("chat_template_kwargs"):
            self._template.check_keywords(chat.keywords)
        if chat.keywords.get("documents") and not self._template.mentions("documents"):
            message = "The model's chat template has no place for documents. Put their text in a message."
            raise RequestError(message, "documents", "unsupported_parameter")
        keywords = self.reply_format.keywords(request) | dict(chat.keywords)
        tools = request.tool_use.tools if request.tool_use else None
        return self.reply_format.fitted(replace(chat, messages=turns, tools=tools, keywords=keywords))

    def _opening(self, chat: Chat, tokens: list[int]) -> int:
        system = [turn for turn in chat.messages[:1] if turn["role"] == "system"]
        if (system or chat.tools) and not pictures_in(system):
            with suppress(QuantUIError):
                other = replace(
                    chat, messages=[*system, {"role": "user", "content": "0"}], continue_final_message=False
                )
                return shared_length(self._template.encode(other), tokens)
        return 0
