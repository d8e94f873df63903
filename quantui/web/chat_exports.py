"""A conversation or a batch as a file to download."""

from fastapi import APIRouter, HTTPException, Request
from fastapi.responses import Response

from quantui.core.errors import QuantUIError
from quantui.jobs import transcripts
from quantui.jobs.chat_store import BATCHES, CONVERSATIONS
from quantui.web.downloads import router as downloads
from quantui.web.visitor import visitor_of

_EXPORTS = {
    "conversation.txt": transcripts.as_text,
    "conversation.json": transcripts.as_json,
    "batch.csv": transcripts.as_csv,
    "batch.json": transcripts.as_json,
}

router = APIRouter(prefix=downloads.prefix, dependencies=downloads.dependencies)


@router.get("/chat/{chat_id}/{file}")
def export(chat_id: str, file: str, request: Request) -> Response:
    visitor = visitor_of(request)
    try:
        chat = (BATCHES if file.startswith("batch") else CONVERSATIONS).find(chat_id, visitor.caller)
    except QuantUIError as error:
        raise HTTPException(409, str(error)) from error
    if not chat or not chat.turns or file not in _EXPORTS:
        raise HTTPException(404, "There is no such conversation or batch. It may have been deleted.")
    headers = {"Content-Disposition": f"attachment; filename={file}", "Cache-Control": "no-store"}
    return Response(_EXPORTS[file](chat, visitor.shown), headers=headers, media_type="application/octet-stream")
