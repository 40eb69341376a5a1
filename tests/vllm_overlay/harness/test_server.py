# SPDX-License-Identifier: Apache-2.0
import os
import socket
import sys

import pytest

from vllm_overlay.harness.server import Server

# Binds as vLLM does, but only once the file that it is given exists.
LATE = """
import http.server, os, sys, time
while not os.path.exists(sys.argv[1]):
    time.sleep(0.01)
class Healthy(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
http.server.HTTPServer((sys.argv[3], int(sys.argv[5])), Healthy).serve_forever()
"""


def test_a_port_is_kept_for_a_server_that_binds_late(tmp_path):
    command = [sys.executable, "-c", LATE, str(tmp_path / "go")]
    with Server(command, dict(os.environ), tmp_path / "late.log") as server:
        with socket.socket() as other, pytest.raises(OSError, match="in use"):
            other.bind(("127.0.0.1", server.port))
        (tmp_path / "go").touch()
        server.wait_until_ready()
