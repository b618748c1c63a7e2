"""`mcp-gateway dev`."""

import json
import socket
import sys
import tempfile
from pathlib import Path

import click
import yaml

from gateway.auth.tokens.minting import mint
from gateway.config.settings import load_settings
from gateway.config.urls import looks_like_sse
from gateway.protocol.messages import Json

DEFAULT_PORT = 8080
TOKEN_HOURS = 12
_BACKEND = "dev"


@click.command("dev", context_settings={"allow_interspersed_args": False})
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    help=f"The port to serve on. The default is {DEFAULT_PORT}, or a free one if that is taken.",
)
@click.option("--origin", multiple=True, help="A browser origin to allow. May be repeated.")
@click.option("--no-sandbox", is_flag=True, help="Run the command with no sandbox.")
@click.argument("server", nargs=-1, type=click.UNPROCESSED, metavar="[-- COMMAND... | URL]")
def command(port: int | None, origin: tuple[str, ...], no_sandbox: bool, server: tuple[str, ...]) -> None:
    """Try the gateway on loopback, with no config.

    It fronts the given server, or a bundled sample, with a policy that allows all that it offers.
    """
    from gateway.app.assembly import Gateway
    from gateway.app.serve import run
    from gateway.ops.console_links import LinkRequest
    from gateway.ops.operator import Operator

    port = port or _free_port(DEFAULT_PORT if port is None else 0)
    config = {
        "url": f"http://127.0.0.1:{port}/mcp",
        "listen": f"127.0.0.1:{port}",
        "admin": f"127.0.0.1:{_free_port(9464)}",
        "origins": list(origin),
        "issuers": [{"issuer": "local"}],
        "backends": {_BACKEND: _backend(server or (sys.executable, "-m", "gateway.sample"), no_sandbox)},
    }
    policy = {"backend": _BACKEND} | {kind: {"*": "allow"} for kind in ("tools", "prompts", "resources")}
    with tempfile.TemporaryDirectory(prefix="mcp-gateway-") as name:
        folder = Path(name)
        (folder / "policies").mkdir()
        (folder / "policies" / "dev.yaml").write_text(yaml.safe_dump(policy))
        (folder / "gateway.yaml").write_text(yaml.safe_dump(config))
        settings = load_settings(folder / "gateway.yaml")
        token = mint(settings, tenant="dev", user="developer", seconds=TOKEN_HOURS * 3600)

        async def greet(gateway: Gateway) -> None:
            link = await gateway.operations.console_links.make(Operator.of_this_process(), LinkRequest())
            click.echo(_greeting(settings.url, token, link.url, str(settings.admin), settings.file))

        run(settings, greet)


def _backend(server: tuple[str, ...], no_sandbox: bool) -> Json:
    if len(server) == 1 and server[0].startswith(("http://", "https://")):
        return {"prefix": "", "url": server[0], "type": "sse" if looks_like_sse(server[0]) else "http"}
    from gateway.sandbox.host_support import obstacle  # `--help` need not import the sandbox.

    # The shell has expanded these already.
    program, *arguments = (word.replace("${", "$${") for word in server)
    backend: Json = {"prefix": "", "command": program, "args": arguments, "cwd": str(Path.cwd())}
    if no_sandbox:
        backend["sandbox"] = "off"
    elif cause := obstacle():
        click.echo(f"Warning: the command runs unconfined, because {cause}.", err=True)
        backend["sandbox"] = "off"
    return backend


def _free_port(preferred: int) -> int:
    try:
        with socket.create_server(("127.0.0.1", preferred)) as probe:
            return int(probe.getsockname()[1])
    except OSError:
        if not preferred:
            raise
        return _free_port(0)


def _greeting(url: str, token: str, console: str, admin: str, config: Path) -> str:
    entry = json.dumps(
        {"gateway": {"type": "http", "url": url, "headers": {"Authorization": "Bearer TOKEN"}}}
    )
    return f"""
URL:     {url}
Token:   {token}
Console: {console}
Metrics: http://{admin}/metrics
Config:  {config}

The console's link works once, within five minutes. For another: mcp-gateway console -c {config}

The token lasts {TOKEN_HOURS} hours, or until you stop with Ctrl+C. Put it in place of TOKEN:

Claude Code  claude mcp add --transport http gateway {url} --header "Authorization: Bearer TOKEN"
Inspector    npx @modelcontextprotocol/inspector --cli {url} --header "Authorization: Bearer TOKEN" --method tools/list
Cursor       .cursor/mcp.json: {{"mcpServers": {entry}}}
VS Code      .vscode/mcp.json: {{"servers": {entry}}}

Audit lines follow.
"""  # noqa: E501
