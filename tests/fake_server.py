"""An inference server on loopback, as vLLM answers, with `transformers` behind it. `fault` changes its replies."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import torch
import transformers


class Server(ThreadingHTTPServer):
    """Unless it is told otherwise, it samples with a top-k of its own."""

    request_queue_size = 256

    def __init__(self, name):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url, self.lock = f"http://127.0.0.1:{self.server_port}/v1", threading.Lock()
        self.bodies, self.headers, self.fault, self.forced = [], [], lambda reply: (200, reply), {}
        self.load(name)

    def load(self, name, tokenizer=None):
        self.model = transformers.AutoModelForCausalLM.from_pretrained(name).eval()
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer or name)

    def handle_error(self, *_):
        """A client may leave."""

    def complete(self, body):
        body, prompt = {"top_k": 2, **body, **self.forced}, body["prompt"]
        prompt = self.tokenizer(prompt)["input_ids"] if isinstance(prompt, str) else prompt
        ids, log_probs, draw = [], [], torch.Generator().manual_seed(body["seed"])
        while len(ids) < body["max_tokens"] and ids[-1:] != [self.tokenizer.eos_token_id]:
            with torch.no_grad():
                log_p = self.model(torch.tensor([prompt + ids])).logits[0, -1].log_softmax(-1)
            kept = log_p.topk(body["top_k"] if body["top_k"] > 0 else len(log_p))
            ids.append(int(kept.indices[torch.multinomial(kept.values.exp(), 1, generator=draw)]))
            log_probs.append(float(log_p[ids[-1]]))
        choice = {"index": 0, "text": self.tokenizer.decode(ids, skip_special_tokens=True), "token_ids": ids}
        choice.update(prompt_token_ids=prompt, finish_reason="length" if len(ids) == body["max_tokens"] else "stop")
        choice.update(logprobs={"token_logprobs": log_probs} if body.get("logprobs") else None)
        return {"choices": [choice], "usage": {"prompt_tokens": len(prompt), "completion_tokens": len(ids)}}


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def _send(self, status, reply, headers=()):
        data = reply if isinstance(reply, bytes) else json.dumps(reply).encode()
        self.send_response(status)
        for header in [("Content-Type", "application/json"), ("Content-Length", len(data)), *headers]:
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(data)

    def do_GET(self):
        self.server.headers.append(self.headers)
        self._send(200, {"data": [{"id": "served"}]})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with self.server.lock:
            self.server.bodies.append(body)
            answer = self.server.fault(self.server.complete(body))
        self._send(*answer)


@contextmanager
def serving(name):
    with Server(name) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
