"""A conversation or a batch as a file to download."""

from fastapi import APIRouter, HTTPException, Request
from fastapi.responses import Response

from quantui.jobs import transcripts
from quantui.web.chats import kept_chats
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
    chat = next((chat for chat in kept_chats(visitor.owner) if chat.id == chat_id), None)
    turns = chat and (chat.batch and chat.batch.turns if file.startswith("batch") else chat.turns)
    if not turns or file not in _EXPORTS:
        raise HTTPException(404, "There is no such conversation. The app may have been started again.")
    headers = {"Content-Disposition": f"attachment; filename={file}", "Cache-Control": "no-store"}
    return Response(_EXPORTS[file](list(turns), visitor.shown), headers=headers, media_type="application/octet-stream")
