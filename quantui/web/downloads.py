"""Results and transcripts as files. A result is streamed from where it lies, so it is never copied first."""

import io
import time
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from urllib.parse import quote

from fastapi import APIRouter, Depends, HTTPException, Request
from fastapi.responses import FileResponse, Response, StreamingResponse

from quantui.jobs import transcripts
from quantui.jobs.results import find_result
from quantui.quality.publish import shared_files
from quantui.web.chats import kept_chats
from quantui.web.visitor import visitor_of

_CHUNK_BYTES = 1 << 20
_EXPORTS = {
    "conversation.txt": transcripts.as_text,
    "conversation.json": transcripts.as_json,
    "batch.csv": transcripts.as_csv,
    "batch.json": transcripts.as_json,
}


async def _require_login(request: Request) -> None:
    """Gradio's login covers only its own routes."""
    if not await request.app.is_authenticated(request):
        raise HTTPException(401, "Log in on the app's page first.")


router = APIRouter(prefix="/download", dependencies=[Depends(_require_login)])


@router.get("/result/{name}")
def result_files(name: str, request: Request, gguf: bool = False) -> Response:
    result = find_result(name, visitor_of(request).owner)
    if result is None:
        raise HTTPException(404, "There is no such result. It may have been deleted.")
    if gguf and (file := next(result.folder.glob("*.gguf"), None)):
        return FileResponse(file, filename=f"{name}.gguf")
    files = shared_files(result.folder, result.scored_record)
    return StreamingResponse(_zipped(name, files), headers=_attachment(f"{name}.zip"), media_type="application/zip")


@router.get("/chat/{chat_id}/{file}")
def transcript(chat_id: str, file: str, request: Request) -> Response:
    visitor = visitor_of(request)
    chat = next((chat for chat in kept_chats(visitor.owner) if chat.id == chat_id), None)
    turns = chat and (chat.batch and chat.batch.turns if file.startswith("batch") else chat.turns)
    if not turns or file not in _EXPORTS:
        raise HTTPException(404, "There is no such conversation. The app may have been started again.")
    content = _EXPORTS[file](list(turns), visitor.shown)
    return Response(content, headers=_attachment(file), media_type="application/octet-stream")


def _attachment(name: str) -> dict[str, str]:
    return {"Content-Disposition": f"attachment; filename*=UTF-8''{quote(name)}", "Cache-Control": "no-store"}


class _Pipe(io.BytesIO):
    """It cannot tell its place, which makes `zipfile` write straight through."""

    def tell(self) -> int:
        raise OSError

    def drain(self) -> bytes:
        written = self.getvalue()
        self.seek(0)
        self.truncate()
        return written


def _zipped(folder: str, files: Mapping[str, Path | bytes]) -> Iterator[bytes]:
    pipe = _Pipe()
    with zipfile.ZipFile(pipe, "w") as archive:
        for name, content in files.items():
            entry = zipfile.ZipInfo(f"{folder}/{name}", time.localtime()[:6])
            entry.external_attr = 0o644 << 16
            with (
                io.BytesIO(content) if isinstance(content, bytes) else content.open("rb") as file,
                archive.open(entry, "w", force_zip64=True) as member,
            ):
                while chunk := file.read(_CHUNK_BYTES):
                    member.write(chunk)
                    yield pipe.drain()
    yield pipe.drain()
