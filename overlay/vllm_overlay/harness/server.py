# SPDX-License-Identifier: Apache-2.0
"""A `vllm serve` on loopback that lives for one benchmark or test."""

import json
import os
import signal
import socket
import subprocess
import time
import urllib.error
import urllib.request
from collections.abc import Iterator
from contextlib import suppress
from http.client import HTTPException
from pathlib import Path
from typing import Any

from vllm_overlay.core.errors import OverlayError

_TIMEOUT_SECONDS = 3600
_NO_PROXY = urllib.request.build_opener(urllib.request.ProxyHandler({}))

# The two sides of a comparison, and the variables that each is started with.
ARMS: dict[str, dict[str, str]] = {
    "stock": {"VLLM_OVERLAY_DISABLE": "all"},
    "overlay": {},
}


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


class Server:
    def __init__(
        self, command: list[str], environment: dict[str, str], log: Path
    ) -> None:
        # vLLM binds the port only once it has started up. Until then this keeps it
        # from being handed out again, and both sockets allow the other's binding.
        self._reservation = socket.socket()
        self._reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._reservation.bind(("127.0.0.1", 0))
        self.port = self._reservation.getsockname()[1]
        self.log = log
        with log.open("wb") as output:
            self._process = subprocess.Popen(
                [*command, "--host", "127.0.0.1", "--port", str(self.port)],
                env=environment | {"VLLM_NO_USAGE_STATS": "1"},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )

    def __enter__(self) -> "Server":
        return self

    def __exit__(self, *_: object) -> None:
        self._process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(20)
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self._reservation.close()

    def wait_until_ready(self) -> None:
        deadline = time.monotonic() + _TIMEOUT_SECONDS
        while self._process.poll() is None and time.monotonic() < deadline:
            with suppress(OSError), _NO_PROXY.open(self.url("/health"), timeout=5):
                return
            time.sleep(0.5)
        raise self.failure("did not start")

    def get(self, path: str) -> str:
        with _NO_PROXY.open(self.url(path), timeout=_TIMEOUT_SECONDS) as response:
            return str(response.read(), "utf-8")

    def post(self, path: str, body: dict[str, Any]) -> Any:
        return json.loads(b"".join(self._lines(path, body)) or "null")

    def stream(self, path: str, body: dict[str, Any]) -> Iterator[Any]:
        """Yield each server-sent event as it arrives."""
        for line in self._lines(path, body | {"stream": True}):
            if line.startswith(b"data: {"):
                event = json.loads(line.removeprefix(b"data: "))
                if "error" in event:
                    raise self.failure(f"answered {path} with {event['error']}")
                yield event

    def _lines(self, path: str, body: dict[str, Any]) -> Iterator[bytes]:
        request = urllib.request.Request(
            self.url(path),
            json.dumps(body).encode(),
            {"Content-Type": "application/json"},
        )
        try:
            with _NO_PROXY.open(request, timeout=_TIMEOUT_SECONDS) as response:
                yield from response
        except urllib.error.HTTPError as error:
            raise self.failure(f"answered {path} with {error.read()!r}") from None
        except (OSError, HTTPException) as error:
            raise self.failure(f"did not answer {path} ({error})") from None

    def url(self, path: str) -> str:
        return f"http://127.0.0.1:{self.port}{path}"

    def failure(self, what: str) -> OverlayError:
        end = "\n".join(self.log.read_text(errors="replace").splitlines()[-80:])
        return OverlayError(f"the {self.log.stem} server {what}. Its log ends:\n{end}")
