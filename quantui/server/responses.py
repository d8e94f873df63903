"""What OpenAI's /v1/responses answers with, whole or as events."""

import itertools
import time

from quantui.engine.request import Accepted, Request
from quantui.server.answers import Block, BlockAnswer, arguments_of, logprob_entries
from quantui.server.bodies import Json
from quantui.server.errors import ApiError
from quantui.server.responses_body import ResponsesBody
from quantui.server.responses_tools import CUSTOM_ARGUMENT, Origin

_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
_EVENTS = {"reasoning": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}


class Response(BlockAnswer):
    _prefix = "resp_"
    _body: ResponsesBody

    def __init__(self, model: str, body: ResponsesBody, request: Request, accepted: Accepted) -> None:
        super().__init__(model, body, request, accepted)
        self._toolbox, self._numbers = body.toolbox(), itertools.count()

    def opening_chunks(self) -> list[Json]:
        return [self._event("created", response=self._response("in_progress")), *self.heartbeat()]

    def heartbeat(self) -> list[Json]:
        return [self._event("in_progress", response=self._response("in_progress"))]

    def failure(self, error: ApiError) -> list[Json]:
        # Some clients read only the first event, and others only the second. Python's raises on a nested error.
        said = {"code": error.code, "message": str(error), "param": error.param}
        failed = self._response("failed") | {"error": {"code": "server_error", "message": str(error)}}
        return [self._event("", type="error", **said) | error.for_openai(), self._event("failed", response=failed)]

    def _opened(self, block: Block) -> list[Json]:
        index = len(self._blocks) - 1
        item = self._item(index, block) | {"status": "in_progress"}
        if block.kind == "call":
            return [self._event("output_item.added", output_index=index, item=item)]
        return [
            self._event("output_item.added", output_index=index, item=item | {"content": []}),
            self._item_event("content_part.added", part=_part(block)),
        ]

    def _grown(self, block: Block, piece: Block) -> list[Json]:
        if self._origin(block).custom:  # Its text is known once the function's arguments are whole.
            return []
        return [self._item_event(f"{_EVENTS[block.kind]}.delta", delta=piece.text, **_logprobs(piece))]

    def _closed(self, block: Block) -> list[Json]:
        index = len(self._blocks) - 1
        item, done = self._item(index, block), f"{_EVENTS[block.kind]}.done"
        if self._origin(block).custom:
            events = [
                self._item_event("custom_tool_call_input.delta", delta=item["input"]),
                self._item_event("custom_tool_call_input.done", input=item["input"]),
            ]
        elif block.kind == "call":
            events = [self._item_event(done, name=item["name"], arguments=block.text)]
        else:
            events = [
                self._item_event(done, text=block.text, **_logprobs(block)),
                self._item_event("content_part.done", part=_part(block)),
            ]
        return [*events, self._event("output_item.done", output_index=index, item=item)]

    def _ended(self) -> list[Json]:
        response = self._final()
        return [self._event(response["status"], response=response)]

    def _final(self) -> Json:
        usage = self.usage
        cut_short = self._endings[0].finish_reason == "length" and not self._request.prefill_only
        return self._response("incomplete" if cut_short else "completed") | {
            "output": list(itertools.starmap(self._item, enumerate(self._blocks))),
            "incomplete_details": {"reason": "max_output_tokens"} if cut_short else None,
            "completed_at": None if cut_short else int(time.time()),
            "usage": {
                "input_tokens": usage.prompt,
                "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
                "output_tokens": usage.completion,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning},
                "total_tokens": usage.prompt + usage.completion,
            },
            **self._engine(),
        }

    def _response(self, status: str) -> Json:
        body, sampling = self._body, self._accepted.sampling
        return {
            "id": self._id,
            "object": "response",
            "created_at": self._created,
            "model": self._model,
            "status": status,
            "output": [],
            **dict.fromkeys(("error", "incomplete_details", "previous_response_id", "usage")),
            **dict.fromkeys(("store", "background"), False),
            "instructions": body.instructions or None,
            "max_output_tokens": body.max_output_tokens,
            "metadata": body.metadata,
            "parallel_tool_calls": body.parallel_tool_calls,
            "reasoning": {"effort": self._request.reasoning_effort, "summary": None},
            "temperature": sampling.temperature,
            "text": {"format": body.text.format or {"type": "text"}},
            "tool_choice": body.tool_choice or "auto",
            "tools": self._toolbox.offered,
            "top_logprobs": body.top_logprobs,
            "top_p": sampling.top_p,
            "truncation": body.truncation,
        }

    def _item(self, index: int, block: Block) -> Json:
        item: Json = {"id": self._item_id(index), "status": "incomplete" if block.cut_short else "completed"}
        if block.kind == "reasoning":
            return item | {"type": "reasoning", "summary": [], "content": [_part(block)]}
        if block.kind == "text":
            return item | {"type": "message", "role": "assistant", "content": [_part(block)]}
        name, namespace, custom = self._origin(block)
        item |= {"call_id": block.call_id, "name": name} | ({"namespace": namespace} if namespace else {})
        if custom:
            return item | {"type": "custom_tool_call", "input": str(arguments_of(block).get(CUSTOM_ARGUMENT, ""))}
        return item | {"type": "function_call", "arguments": block.text}

    def _origin(self, block: Block) -> Origin:
        return self._toolbox.origins.get(block.name, Origin(block.name))

    def _item_id(self, index: int) -> str:
        return f"{_ID_PREFIXES[self._blocks[index].kind]}_{self._id.removeprefix(self._prefix)}{index:02x}"

    def _item_event(self, kind: str, /, **fields: object) -> Json:
        """About the open item."""
        index = len(self._blocks) - 1
        part = {} if self._blocks[index].kind == "call" else {"content_index": 0}
        return self._event(kind, item_id=self._item_id(index), output_index=index, **part, **fields)

    def _event(self, kind: str, /, **fields: object) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers)} | fields


def _part(block: Block) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": []} | _logprobs(block)


def _logprobs(block: Block) -> Json:
    return {"logprobs": logprob_entries(block.scores)} if block.kind == "text" else {}
