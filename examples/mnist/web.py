"""mnist-web: serves a page that reads drawn digits and trains a network, both in the browser."""

from __future__ import annotations

import argparse
import contextlib
import os
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path, PurePosixPath

import numpy as np

from .. import _common
from .._common import say
from . import digits, web_graphs

HOST = "127.0.0.1"
PAGE = Path(__file__).with_name("page")
MODULE_FILES = ("gradloom.mjs", "gradloom.wasm")
TYPES = {".html": "text/html", ".css": "text/css", ".mjs": "text/javascript", ".wasm": "application/wasm"}
# The browser itself then refuses any other host.
POLICY = "default-src 'self'; script-src 'self' 'wasm-unsafe-eval'; img-src 'self' data:"


def _parser() -> argparse.ArgumentParser:
    parser = _common.Parser(prog="mnist-web", description="Serves a page that reads digits and trains a network.")
    add, add_source = parser.add_argument, parser.add_mutually_exclusive_group().add_argument
    add("model", nargs="?", type=Path, metavar="MODEL", help="any that mnist-eval reads (default: train one now)")
    add_source("--data", type=Path, metavar="DIR", help="a folder with MNIST's four files (default: a bundled sample)")
    add_source("--download", action="store_true", help="use all of MNIST, fetching it once")
    add("--mirror", default=digits.MIRROR, metavar="URL", help="where --download looks (default: %(default)s)")
    add("--port", type=int, default=8000, metavar="N", help="0 takes any free one (default: %(default)s)")
    add(
        "--wasm",
        type=Path,
        default=os.environ.get("GRADLOOM_WASM") or "build/wasm",
        metavar="DIR",
        help="the folder of gradloom.mjs (default: $GRADLOOM_WASM or build/wasm)",
    )
    return parser


def _digits(args: argparse.Namespace, part: str) -> digits.Digits:
    if not args.data:
        return digits.load(args, part) if args.download else digits.sample(part)
    names = sorted(path.name for path in args.data.iterdir() if path.is_file())

    def find(usual_name: str) -> Path:
        start = usual_name.partition("-idx")[0]  # Copies differ in what follows.
        for name in names:
            if name.startswith(start):
                return Path(args.data, name)
        raise ValueError(f"{args.data}: there is no {usual_name}, gzipped or not")

    return digits.read(*map(find, digits.DOWNLOADS[part]))


def _files(args: argparse.Namespace) -> dict[str, bytes]:
    """All that is served, by name."""
    for name in MODULE_FILES:
        if not (args.wasm / name).is_file():
            raise ValueError(f"there is no {args.wasm / name}: run `make wasm` in the checkout, or give --wasm DIR")
    files = {path.name: path.read_bytes() for path in (*PAGE.iterdir(), *(args.wasm / name for name in MODULE_FILES))}
    parts = {part: _digits(args, part) for part in ("train", "test")}
    for part, (images, labels) in parts.items():
        files |= {f"{part}-images": images.tobytes(), f"{part}-labels": labels.astype(np.uint8).tobytes()}
    return files | web_graphs.files(args.model, parts["train"])


class _Server(ThreadingHTTPServer):
    files: dict[str, bytes]
    request_queue_size = 64  # The page asks for a dozen files at once.


class _Handler(BaseHTTPRequestHandler):
    server: _Server

    def handle(self) -> None:
        with contextlib.suppress(ConnectionError):  # The page was closed or reloaded.
            super().handle()

    def do_GET(self) -> None:
        name = self.path.partition("?")[0].removeprefix("/") or "index.html"
        if (content := self.server.files.get(name)) is None:
            return self.send_error(HTTPStatus.NOT_FOUND)
        self.send_response(HTTPStatus.OK)
        self.send_header("Content-Type", TYPES.get(PurePosixPath(name).suffix, "application/octet-stream"))
        self.send_header("Content-Length", str(len(content)))
        self.send_header("Content-Security-Policy", POLICY)
        self.send_header("Cache-Control", "no-store")
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)

    do_HEAD = do_GET

    def log_message(self, format: str, *args: object) -> None:
        pass


@_common.command("mnist-web")
def main(argv: _common.Arguments = None) -> None:
    args = _parser().parse_args(argv)
    try:
        server = _Server((HOST, args.port), _Handler)
    except (OSError, OverflowError) as error:
        raise OSError(f"cannot listen on port {args.port}: {error}; choose another with --port") from None
    with server:
        server.files = _files(args)
        with contextlib.suppress(KeyboardInterrupt):
            say(f"open http://{HOST}:{server.server_port}/ in a browser; Ctrl-C stops the server")
            server.serve_forever()


if __name__ == "__main__":
    main()
