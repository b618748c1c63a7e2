"""Tokens that must be refused: how each is made from an issuer, and what the operator is told."""

import hashlib
import hmac
import json
import time

from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat
from jwt.utils import base64url_encode

from tests.auth.issuer import private_key, public_jwk


def assembled(header, claims, sign=lambda _: b""):
    signed = b".".join(base64url_encode(json.dumps(part).encode()) for part in (header, claims))
    return (signed + b"." + base64url_encode(sign(signed))).decode()


def _public_key_as_secret(issuer):
    secret = private_key("rsa").public_key().public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo)
    header = {"alg": "HS256", "kid": "rsa"}
    return assembled(header, issuer.claims(), lambda signed: hmac.digest(secret, signed, hashlib.sha256))


def _changed_after_signing(issuer):
    header, _, signature = issuer.token().split(".")
    return ".".join((header, issuer.token(org="globex").split(".")[1], signature))


def _with(**claims):
    return lambda issuer: issuer.token(**claims)


BAD_TOKENS = {
    "junk": (lambda _: "not-a-token", "not a JWT"),
    "two tokens": (lambda issuer: f"{issuer.token()} {issuer.token()}", "no spaces"),
    "claims in a list": (lambda _: assembled({"alg": "ES256"}, []), "damaged JWT"),
    "unsigned": (lambda issuer: assembled({"alg": "none"}, issuer.claims()), "algorithm 'none'"),
    "algorithm in a list": (lambda issuer: assembled({"alg": ["ES256"]}, issuer.claims()), "algorithm"),
    "empty signature": (lambda issuer: assembled({"alg": "ES256"}, issuer.claims()), "signature is wrong"),
    "public key as a secret": (_public_key_as_secret, "algorithm 'HS256'"),
    "changed after signing": (_changed_after_signing, "signature is wrong"),
    "another key under a known id": (_with(key="ec-2", header={"kid": "ec"}), "signature is wrong"),
    "a key of another kind": (_with(key="ec", header={"kid": "rsa"}), "signature is wrong"),
    "unknown key": (_with(key="ec-2"), "no signing key 'ec-2'"),
    "key brought along": (_with(key="ec-2", header={"kid": None, "jwk": public_jwk("ec-2")}), "signature"),
    "unknown critical header": (_with(header={"crit": ["x"], "x": 1}), "damaged JWT"),
    "expired": (lambda issuer: issuer.token(exp=int(time.time()) - 1), "expired"),
    "no expiry": (_with(exp=None), "no `exp`"),
    "expiry as text": (_with(exp="9999999999"), "`exp` is not a time"),
    "expiry past all time": (_with(exp=2**62), "`exp` is not a time"),
    "expiry not a number": (_with(exp=float("nan")), "damaged JWT"),
    "not yet valid": (lambda issuer: issuer.token(nbf=int(time.time()) + 300), "not valid for another"),
    "foreign issuer": (_with(iss="https://id.example.org"), "issuer found: 'https://id.example.org'"),
    "issuer with a slash": (lambda issuer: issuer.token(iss=f"{issuer.url}/"), "issuer expected"),
    "issuer in a list": (lambda issuer: issuer.token(iss=[issuer.url]), "issuer expected"),
    "no audience": (_with(aud=None), "audience found: none"),
    "empty audience": (_with(aud=[]), "audience found: none"),
    "foreign audience": (
        _with(aud=["api://other"]),
        "audience found: ['api://other']; audience expected: 'h",
    ),
    "longer audience": (lambda issuer: issuer.token(aud=f"{issuer.audience}/x"), "audience expected"),
    "audience as a key": (lambda issuer: issuer.token(aud={issuer.audience: 1}), "audience expected"),
    "no tenant": (_with(org=None), "tenant claim (org) is missing"),
    "empty tenant": (_with(org=""), "tenant claim"),
    "two tenants": (_with(org=["acme", "globex"]), "tenant claim"),
    "numeric tenant": (_with(org=7), "tenant claim"),
    "long tenant": (_with(org="a" * 257), "tenant claim"),
    "half a character": (_with(sub="\ud800"), "damaged JWT"),
    "no user": (_with(sub=None), "user claim (sub) is missing"),
    "client as an object": (_with(client_id={"a": 1}), "client claim"),
    "ID token by its hash": (_with(at_hash="x"), "ID token"),
    "ID token by its nonce": (_with(nonce="x"), "ID token"),
    "ID token by its type": (_with(typ="ID", scope="mcp"), "`typ` is 'ID'"),
    "ID token by its use": (_with(token_use="id"), "`token_use` is 'id'"),
    "logout token": (_with(header={"typ": "logout+jwt"}), "'logout+jwt'"),
    "bound to a key": (_with(cnf={"jkt": "x"}), "bound to a key"),
}
