"""Calls the admin API of a running gateway."""

import http.client
from contextlib import closing

import msgspec

from gateway.cluster.opening import secrets_of
from gateway.config.settings import Settings
from gateway.config.units import Address
from gateway.ops.api.operations import Operation, Q, R
from gateway.ops.api.signing import sign
from gateway.ops.errors import OperationError
from gateway.ops.operator import Operator
from gateway.protocol.messages import encode
from gateway.protocol.numbers import decode_json

TIMEOUT_SECONDS = 60

_LOOPBACK_FOR = {"0.0.0.0": "127.0.0.1", "::": "::1"}


class _Refused(msgspec.Struct):
    """The body of any answer but 200."""

    error: list[str]


class AdminClient:
    """Each call raises OperationError if the gateway refuses it or cannot be reached."""

    def __init__(
        self, settings: Settings, address: Address | None = None, seconds: float = TIMEOUT_SECONDS
    ) -> None:
        address = address or settings.admin
        self._address = Address(_LOOPBACK_FOR.get(address.host, address.host), address.port)
        self._settings = settings
        self._seconds = seconds

    def ask(self, operation: Operation[Q, R], request: Q) -> R:
        try:
            body = encode(request)
        except UnicodeEncodeError:
            raise OperationError("An option's value is not valid UTF-8.") from None
        status, answer = self._post(f"/api/{operation.name}", body)
        try:
            if status == 200:
                return msgspec.convert(decode_json(answer), operation.report)
            lines = msgspec.json.decode(answer, type=_Refused).error
        except ValueError:
            lines = [f"{self._address} is not the admin port of a gateway of this release (HTTP {status})."]
        raise OperationError(*lines)

    def _post(self, path: str, body: bytes) -> tuple[int, bytes]:
        headers = {
            "Content-Type": "application/json",
            "Authorization": sign(self._secret(), "POST", path, body, Operator.of_this_process().name),
        }
        connection = http.client.HTTPConnection(self._address.host, self._address.port, timeout=self._seconds)
        try:
            with closing(connection):
                connection.request("POST", path, body, headers)
                response = connection.getresponse()
                return response.status, response.read()
        except (OSError, http.client.HTTPException) as error:
            raise OperationError(
                f"No gateway answers at {self._address}: {getattr(error, 'strerror', None) or error}. "
                "Start it with `mcp-gateway serve`, or give its admin port with --admin."
            ) from None

    def _secret(self) -> str:
        settings = self._settings
        try:
            if not settings.secret:
                (settings.data_dir / "secret").stat()  # A new one would be of no use, so none is made.
        except OSError as error:
            raise OperationError(
                f"No gateway is known to run from {settings.data_dir}: its secret cannot be read "
                f"({error.strerror}). Start it with `mcp-gateway serve`. If it is running, "
                "run this on its host, and as its user."
            ) from None
        return secrets_of(settings)[0]
