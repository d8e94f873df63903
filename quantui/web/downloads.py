"""Results as files. One is streamed from where it lies, so it is never copied first."""

import io
import time
import zipfile
from collections.abc import Iterator, Mapping
from urllib.parse import quote

from fastapi import APIRouter, Depends, HTTPException, Request
from fastapi.responses import FileResponse, Response, StreamingResponse

from quantui.core.errors import QuantUIError
from quantui.formats.sharing import SharedFile
from quantui.jobs.results import find_result
from quantui.results.shared_files import shared_files
from quantui.web.visitor import visitor_of

_CHUNK_BYTES = 1 << 20


async def _require_login(request: Request) -> None:
    """Gradio's login covers only its own routes."""
    if not await request.app.is_authenticated(request):
        raise HTTPException(401, "Log in on the app's page first.")


router = APIRouter(prefix="/download", dependencies=[Depends(_require_login)])


@router.get("/result/{name}")
def result_files(name: str, request: Request, gguf: bool = False) -> Response:
    visitor = visitor_of(request)
    result = find_result(name, visitor.owner)
    if result is None:
        raise HTTPException(404, "There is no such result. It may have been deleted.")
    try:
        shared = shared_files(result.folder, result.record)
    except QuantUIError as error:
        raise HTTPException(409, visitor.shown(str(error))) from error
    if gguf and (only := next((each for each in shared.files if each.endswith(".gguf")), None)):
        file = shared.files[only]
        if file.path and not file.head:  # A browser can resume this kind.
            return FileResponse(file.path, filename=only)
        return StreamingResponse(_chunks(file), headers=_attachment(only) | {"Content-Length": str(file.size)})
    archive = _zipped(shared.name, shared.files)
    return StreamingResponse(archive, headers=_attachment(f"{shared.name}.zip"), media_type="application/zip")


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
