"""Where instances keep their files."""

import hashlib
import re
from pathlib import Path

from gateway.base.principal import Principal
from gateway.config.settings import Settings


def data_folder(settings: Settings, backend: str, caller: Principal) -> Path:
    """The `{data}` of the caller's instance. No such folder lies inside another."""
    root = settings.data_dir / "instances" / folder_name(backend)
    isolation = settings.backends[backend].isolation  # type: ignore[index]
    if isolation == "shared":
        return root / "shared"
    tenant = root / folder_name(caller.tenant)
    return tenant / ("tenant" if isolation == "tenant" else folder_name(caller.user))


def folder_name(text: str) -> str:
    """Readable at its start; the digest keeps it short, and distinct where a file system folds case."""
    digest = hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:32]
    return f"{re.sub(r'[^A-Za-z0-9]', '_', text[:24]).lower()}-{digest}"
