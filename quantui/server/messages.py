"""What Anthropic's /v1/messages answers with, whole or as events."""

from quantui.server.answers import Block, BlockAnswer, arguments_of
from quantui.server.bodies import Json
from quantui.server.errors import ApiError

# Anthropic signs its models' thinking. Nothing here reads a signature, but clients drop a block that has none.
_SIGNATURE = "unsigned"
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class Message(BlockAnswer):
    _prefix = "msg_"

    def opening_chunks(self) -> list[Json]:
        return [{"type": "message_start", "message": self._message()}]

    def heartbeat(self) -> list[Json]:
        return [{"type": "ping"}]

    def failure(self, error: ApiError) -> list[Json]:
        return [error.for_anthropic()]

    def _opened(self, block: Block) -> list[Json]:
        unsigned = {"signature": ""} if block.kind == "reasoning" else {}
        return [self._event("start", content_block=_content(block) | unsigned)]

    def _grown(self, block: Block, piece: Block) -> list[Json]:
        kind, key = _DELTAS[block.kind]
        return [self._event("delta", delta={"type": kind, key: piece.text})]

    def _closed(self, block: Block) -> list[Json]:
        signing = self._event("delta", delta={"type": "signature_delta", "signature": _SIGNATURE})
        return [signing] * (block.kind == "reasoning") + [self._event("stop")]

    def _ended(self) -> list[Json]:
        delta = {"type": "message_delta", "delta": self._stop(), "usage": self._usage()}
        return [delta | self._engine(), {"type": "message_stop"}]

    def _final(self) -> Json:
        return self._message() | {"content": list(map(_content, self._blocks))} | self._stop() | self._engine()

    def _message(self) -> Json:
        return {
            "id": self._id,
            "type": "message",
            "role": "assistant",
            "model": self._model,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._usage(),
        }

    def _stop(self) -> Json:
        ending, usage = self._endings[0], self.usage
        if ending.finish_reason == "length":
            full = usage.prompt + usage.completion == self._accepted.context
            early = full and usage.completion != self._accepted.sampling.max_tokens
            return {"stop_reason": "model_context_window_exceeded" if early else "max_tokens", "stop_sequence": None}
        if ending.finish_reason == "tool_calls":
            return {"stop_reason": "tool_use", "stop_sequence": None}
        if ending.stop_string in self._request.sampling.stop:  # The model may have stop strings of its own.
            return {"stop_reason": "stop_sequence", "stop_sequence": ending.stop_string}
        return {"stop_reason": "end_turn", "stop_sequence": None}

    def _usage(self) -> Json:
        """Here the input leaves out what was read from the cache."""
        usage = self.usage
        return {
            "input_tokens": usage.prompt - usage.cached,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": usage.cached,
            "output_tokens": usage.completion,
            "output_tokens_details": {"thinking_tokens": usage.reasoning},
        }

    def _event(self, kind: str, **fields: object) -> Json:
        """About the open block."""
        return {"type": f"content_block_{kind}", "index": len(self._blocks) - 1} | fields


def _content(block: Block) -> Json:
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": _SIGNATURE}
    if block.kind == "text":
        return {"type": "text", "text": block.text}
    return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": arguments_of(block)}
