"""A stand-in for an OpenAI-compatible chat endpoint, on loopback."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        reply = self.server.pages.get(self.path)
        self._send(200 if reply else 404, reply)

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(request)
        answer = self.server.answer(request)
        if isinstance(answer, int):
            answer = answer, {"error": {"message": f"no, {self.headers['Authorization']}"}}
        if isinstance(answer, dict):
            choice = {"index": 0, "finish_reason": answer.pop("finish_reason", "stop"), "message": answer}
            usage = answer.pop("usage", {"completion_tokens": 7})
            answer = 200, {"choices": [choice], "usage": usage, "model": answer.pop("model", None)}
        self._send(*answer)

    def _send(self, status, reply):
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("retry-after-ms", "1")
        self.end_headers()
        self.wfile.write(reply if isinstance(reply, bytes) else json.dumps(reply).encode())

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 256

    def handle_error(self, *_):  # a client that a test has killed
        pass


@contextmanager
def chat_server(answer, card=None):
    """`answer` takes a request, and gives the message to reply with, an error's status, or a status and a body.

    `card` is what the server tells of its model.
    """
    with Server(("127.0.0.1", 0), Handler) as server:
        server.answer, server.requests, server.url = answer, [], f"http://127.0.0.1:{server.server_port}/v1"
        server.pages = {"/v1/models": {"data": [card]}} if card else {}
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
