"""An OpenAI-compatible server on loopback, which answers as a test tells it to."""

import json
import re
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from trl_tldr.llm.server import PROBE

KEY = "sk-not-a-real-key"


def answers_in(text):
    return re.findall(r"<(?:answer|summary)[^>\n]*>\n(.*?)\n</(?:answer|summary)>", text, re.S)


def prefers_good(text):
    first, second = ("good" in answer for answer in answers_in(text))
    return f"Reasons.\n[[{'C' if first == second else 'A' if first else 'B'}]]"


def checks_last_word(text):
    """A criterion is met if the answer holds its last word."""
    [criterion] = re.findall(r"<criterion>\n(.*?)\.?\n</criterion>", text, re.S)
    return json.dumps({"reason": "Looked.", "met": criterion.split()[-1] in answers_in(text)[0]})


def completion(text, finish_reason="stop", **more):
    return {
        "choices": [
            {"index": 0, "message": {"role": "assistant", "content": text}, "finish_reason": finish_reason, **more}
        ]
    }


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        is_probe = request["messages"][-1]["content"] == PROBE
        with self.server.lock:
            (self.server.probes if is_probe else self.server.requests).append(request)
        if (given := self.headers["Authorization"]) != f"Bearer {KEY}":
            reply = 401, {"error": {"message": f"Incorrect key: {given}"}}
        elif (reply := self.server.intercept(request)) is None:
            reply = "OK" if is_probe else self.server.respond(request["messages"][-1]["content"])
        status, body, *headers = (
            reply if isinstance(reply, tuple) else (200, completion(reply) if isinstance(reply, str) else reply)
        )
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        with suppress(OSError):  # the client has given up
            self.send_response(status)
            for name, value in (
                ("Content-Type", "application/json"),
                ("Content-Length", len(body)),
                *(headers[0] if headers else {"retry-after-ms": 1}).items(),
            ):
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextmanager
def serving(respond=prefers_good):
    """`respond` takes the last message, and gives a reply's text, a whole body, or a status, a body and headers."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.respond, server.requests, server.lock = respond, [], threading.Lock()
        server.probes, server.intercept = [], lambda request: None  # which sees whole requests, trial calls too
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server
        finally:
            server.shutdown()
