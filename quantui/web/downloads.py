"""Results and chats as files. A result is streamed from where it lies, so it is never copied first."""

import io
import time
import zipfile
from collections.abc import Iterator, Mapping
from urllib.parse import quote

from fastapi import APIRouter, Depends, HTTPException, Request
from fastapi.responses import FileResponse, Response, StreamingResponse

from quantui.core.errors import QuantUIError
from quantui.formats.registry import FORMATS
from quantui.formats.sharing import SharedFile
from quantui.jobs import transcripts
from quantui.jobs.chat_pictures import thumbnail
from quantui.jobs.chat_store import BATCHES, CONVERSATIONS, ChatStore, SavedChat
from quantui.jobs.results import find_result, require_result
from quantui.results.shared_files import shared_files
from quantui.web.visitor import caller_of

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
    caller = caller_of(request)
    result = find_result(name, caller.owner)
    if result is None:
        raise HTTPException(404, "There is no such result. It may have been deleted.")
    try:
        record = require_result(result.result_name, caller.owner).record if result.size else result.record
        if record and (size := result.size):
            record = record.keeping(lambda each: each.name == size.name)
        shared = shared_files(result.folder, record)
    except QuantUIError as error:
        raise HTTPException(409, caller.shown(str(error))) from error
    alone = tuple(format.suffix for format in FORMATS.values() if format.zip_offer)
    weights = [each for each in shared.files if each.endswith(alone)]
    if gguf and len(weights) == 1:  # A split model, or one with a vision tower, needs the zip.
        file = shared.files[only := weights[0]]
        if file.path and not file.head:  # A browser can resume this kind.
            return FileResponse(file.path, filename=only)
        return StreamingResponse(_chunks(file), headers=_attachment(only) | {"Content-Length": str(file.size)})
    top = f"{shared.name}-{result.size.name}" if result.size else shared.name
    return StreamingResponse(
        _zipped(top, shared.files), headers=_attachment(f"{top}.zip"), media_type="application/zip"
    )


@router.get("/chat/{chat_id}/{file}")
def chat_export(chat_id: str, file: str, request: Request) -> Response:
    caller = caller_of(request)
    chat = _find(BATCHES if file.startswith("batch") else CONVERSATIONS, chat_id, request)
    if not chat or not chat.turns or file not in _EXPORTS:
        raise HTTPException(404, "There is no such conversation or batch. It may have been deleted.")
    headers = {"Content-Disposition": f"attachment; filename={file}", "Cache-Control": "no-store"}
    return Response(_EXPORTS[file](chat, caller.shown), headers=headers, media_type="application/octet-stream")


@router.get("/chat/{chat_id}/pictures/{digest}")
def chat_picture(chat_id: str, digest: str, request: Request, small: bool = False) -> Response:
    chat = _find(CONVERSATIONS, chat_id, request)
    if not chat or not (picture := chat.pictures.get(digest)):
        raise HTTPException(404, "There is no such picture. Its conversation may have been deleted.")
    picture = thumbnail(picture) if small else picture
    headers = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}
    return Response(picture.data, headers=headers, media_type=picture.media_type)


def _find(store: ChatStore, chat_id: str, request: Request) -> SavedChat | None:
    try:
        return store.find(chat_id, caller_of(request))
    except QuantUIError as error:
        raise HTTPException(409, str(error)) from error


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


def _chunks(content: SharedFile) -> Iterator[bytes]:
    with content.open() as file:
        while chunk := file.read(_CHUNK_BYTES):
            yield chunk


def _zipped(folder: str, files: Mapping[str, SharedFile]) -> Iterator[bytes]:
    pipe = _Pipe()
    with zipfile.ZipFile(pipe, "w") as archive:
        for name, content in files.items():
            entry = zipfile.ZipInfo(f"{folder}/{name}", time.localtime()[:6])
            entry.external_attr = 0o644 << 16
            with archive.open(entry, "w", force_zip64=True) as member:
                for chunk in _chunks(content):
                    member.write(chunk)
                    yield pipe.drain()
    yield pipe.drain()
