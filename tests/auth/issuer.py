"""An identity provider on loopback that signs whatever a test asks for, and records what it is sent."""

import base64
import functools
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import parse_qsl, unquote

import jwt
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa

URL = "https://mcp.example.com/mcp"
CLIENT = {"client_id": "gateway", "client_secret": "s3cret: &/+é"}


@functools.cache
def private_key(kind):
    if kind.startswith("rsa"):
        return rsa.generate_private_key(65537, 1024 if kind == "rsa-weak" else 2048)
    return ed25519.Ed25519PrivateKey.generate() if kind == "ed" else ec.generate_private_key(ec.SECP256R1())


def algorithm_of(kind):
    return {"rs": "RS256", "ec": "ES256", "ed": "EdDSA"}[kind[:2]]


def public_jwk(kind, **fields):
    algorithm = jwt.get_algorithm_by_name(algorithm_of(kind))
    return algorithm.to_jwk(private_key(kind).public_key(), as_dict=True) | {"kid": kind} | fields


def present(values):
    return {name: value for name, value in values.items() if value is not None}


class Request(NamedTuple):
    path: str
    headers: dict
    form: dict

    @property
    def client(self):
        if "Authorization" not in self.headers:
            return {name: self.form.get(name) for name in CLIENT}
        pair = base64.b64decode(self.headers["Authorization"].removeprefix("Basic ")).decode()
        return dict(zip(CLIENT, map(unquote, pair.split(":")), strict=True))


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        request = Request(self.path, dict(self.headers), dict(parse_qsl(body)))
        self.server.requests.append(request)
        status, answer, *headers = self.server.answer(request)
        content = answer if isinstance(answer, bytes) else json.dumps(answer).encode()
        self.send_response(status)
        for name, value in [("Content-Type", "application/json"), ("Content-Length", len(content)), *headers]:
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST

    def log_message(self, *_):
        pass


class Issuer(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, tls=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}/realm"
        self.requests = []
        self.audience = URL
        self.keys = [public_jwk("rsa"), public_jwk("ec"), public_jwk("ed")]
        self.metadata_path = "/realm/.well-known/openid-configuration"
        self.metadata = {
            "issuer": self.url,
            "jwks_uri": f"{self.url}/keys",
            "token_endpoint": f"{self.url}/token",
            "introspection_endpoint": f"{self.url}/introspect",
        }
        self.opaque = {}
        self.grant = {"token_type": "Bearer", "expires_in": 600}
        self.broken = None
        """An answer that is given to every request."""
        self.responsive = threading.Event()
        self.responsive.set()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.responsive.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        """The gateway hangs up on answers that are too long or too late."""

    def asked(self, ending):
        return [request for request in self.requests if request.path.endswith(ending)]

    def entry(self, **keys):
        return present({"issuer": self.url, "tenant_claim": "org"} | keys)

    def claims(self, **claims):
        usual = {"iss": self.url, "aud": self.audience, "sub": "alice", "org": "acme"}
        return present(usual | {"exp": int(time.time()) + 600} | claims)

    def token(self, key="ec", header=None, algorithm=None, **claims):
        """A claim or a header field that is None is left out."""
        payload = json.dumps(self.claims(**claims)).encode()
        header = present({"kid": key} | (header or {}))
        return jwt.PyJWS().encode(payload, private_key(key), algorithm or algorithm_of(key), header)

    def opaque_token(self, **claims):
        token = f"opaque-{len(self.opaque)}-{self.server_port}"
        self.opaque[token] = {"active": True} | self.claims(**claims)
        return token

    def answer(self, request):
        """A status, a body and any headers."""
        self.responsive.wait()
        if self.broken:
            return self.broken
        if request.path == self.metadata_path:
            return 200, self.metadata
        if request.path == "/realm/keys":
            return 200, {"keys": self.keys}
        if request.path not in ("/realm/introspect", "/realm/token"):
            return 404, {}
        if request.client != CLIENT:
            return 401, {"error": "invalid_client"}
        if request.path == "/realm/introspect":
            return 200, self.opaque.get(request.form["token"], {"active": False})
        issued = {"access_token": f"issued-{len(self.asked('/token'))}"} | self.grant
        return 200, present(issued), ("Set-Cookie", "session=one-user")
