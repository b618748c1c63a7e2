"""Judges from a setting's name, and from the look of its value, whether it is a secret.

The less the name says, the more the value must look like a secret. `API_TOKEN` is one whatever it holds.
`JIRA_PROJECT_KEY` is one only if its value looks random.
"""

import enum
import functools
import os
import re


class Meaning(enum.Enum):
    """What a name says about its value."""

    ORDINARY = enum.auto()
    """`REGION`, or a setting about a secret, such as `TOKEN_URL`."""
    UNLIKELY = enum.auto()
    """`CACHE_KEY` or `SECRETS_BACKEND`. It is a secret only if part of the value looks random."""
    DOUBTFUL = enum.auto()
    """`MAPS_KEY` or `BASIC_AUTH`. It is a secret unless the value reads like a name or an address."""
    AMBIGUOUS = enum.auto()
    """`API_KEY_BACKEND` may be a backend's key, or say where keys are kept.

    It counts as LIKELY, unless the value names a host or a well-known system.
    """
    LIKELY = enum.auto()
    """`DB_PASSWORD_REPORTS`. It is a secret unless the value is a short word or an address."""
    SECRET = enum.auto()
    """`API_TOKEN`."""
    PASSWORD = enum.auto()
    """A secret that a person may have chosen, which can therefore look like anything."""


# These patterns are matched against a name in lower case, with underscores between its words.
# What may follow the word that says what a value is, as in DB_PASSWORD_PROD_2.
_QUALIFIERS = (
    r"\d*(_(\d+|v\d+|prod|production|staging|stage|dev|test|live|local|old|new|primary|secondary|admin|root"
    r"|read|write|readonly|only|ro|rw|value|string|base|b64|base64|hex|pem|json))*$"
)
_PASSWORD = re.compile(rf"(passw(or)?d|pass_?phrase|passcode|(^|_)(db|ssh|smtp)?(pass|pwd|pw)){_QUALIFIERS}")
_SECRET_KEY = r"(api|access|private|secret|license|encryption|signing|master)_?key"
_SECRET = re.compile(rf"(token|secret|authorization|{_SECRET_KEY}s?){_QUALIFIERS}")
_PASSWORD_WORD = re.compile(r"passw(or)?d|pass_?phrase")
_STRONG_WORD = re.compile(
    rf"{_PASSWORD_WORD.pattern}|token|secret|credential|authorization|(api|access|private)_?key"
)
_VAGUE_WORD = re.compile(
    r"(^|_)((app|auth)?keys?|creds?|pass|pwd|pw|pat|auth|bearer|jwt|cookie|sig|signature|salt)(_|\d|$)"
)
_SWITCH_OR_COUNT = r"^(max|min|num|use|enable|disable|no)_"
_ABOUT_A_SECRET = re.compile(
    rf"{_SWITCH_OR_COUNT}|tokenizer|(public|publishable)_?key$"
    r"|(?<!secret)_id$|_(file|path|dir|url|uri|endpoint|host|port|name|user|username|email|type|mode|method"
    r"|provider|prefix|scopes?|audience|issuer|domain|region|env|var|enabled|required|limit|count|size|length"
    r"|ttl|timeout|expiry|algorithm|hasher|sock|arn|version|format)$"
)
# A secret may be kept in one of these, or be the secret for it.
_PLACE = (
    r"(profile|backend|store|storage|project|namespace|server|vault|realm|source|manager|table|bucket|cache"
    r"|engine|role)"
)
_PROBABLY_ABOUT_A_SECRET = re.compile(
    rf"_({_PLACE}|id|alias|location|helper|command|process|policy|strategy|flow|grant|scheme|encoding|encoder"
    r"|header|field|claim|param|label|pattern|regex|driver|class|model|mount|interval|lifetime)$"
)
_ONE_SECRET = rf"({_PASSWORD_WORD.pattern}|(^|_)(pass|pwd)|token|secret|credentials?|{_SECRET_KEY})"
_FOR_SOMETHING = re.compile(
    rf"{_ONE_SECRET}(_[a-z0-9]+){{0,4}}_{_PLACE}$|{_ONE_SECRET}_(email|provider)$"
    rf"|({_PASSWORD_WORD.pattern})_(user|host)$"
)
_KNOWN_SETTING = re.compile(
    rf"{_SWITCH_OR_COUNT}|secret_(manager|store|vault)_|token_(bucket|table)$"
    r"|credentials?_(profile|source|provider|manager|store)$"
)
_IDENTIFIER = re.compile(
    r"(^|_)(project|space|issue|board|repo|cache|partition|sort|row|range|hash|foreign|routing|group|lookup"
    r"|index|object|s3|file|state|storage|redis|queue|tag|label|flag|idempotency)_keys?$|(^|_)signature$"
)
# A primary key is a column's name to a database, but a credential to Azure.
_NAMES_A_KEY = re.compile(rf"(^|(?<!primary)(?<!unique)_)(key|auth|salt){_QUALIFIERS}|(^|_)(pass|pwd|pw)_")
_WORD_BREAK = re.compile(r"(?<=[a-z])(?=[A-Z])|[^A-Za-z0-9]+")

# These are matched against a value.
LONG_RANDOM = re.compile(r"(?=\D*\d)(?=[^a-z]*[a-z])(?=[^A-Z]*[A-Z])[\w=-]{24,}|[0-9a-f]{32,}")
_SWITCH = re.compile(r"true|false|yes|no|on|off|none|null|[01]?", re.IGNORECASE)
_WORD = re.compile(
    r"[A-Za-z0-9]{0,3}|\d{1,8}|(?:[A-Z]?[a-z]{2,14}(?:[A-Z][a-z]{2,14}){0,4}|[A-Z]{1,12})\d{0,6}"
)
_WORD_WITH_NUMBER = re.compile(r"[A-Z]{0,10}\d{1,4}[A-Z]{1,10}|[a-z]{0,10}\d{1,4}[a-z]{1,10}")  # B2BSALES
_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.IGNORECASE)
_PASSPHRASE = re.compile(r"(?=.{16})[A-Za-z]+\d*([- ][A-Za-z]+\d*){2,}")
_HOST = re.compile(
    r"([a-z0-9-]+\.)+(com|net|org|dev|app|cloud|internal|local|corp|example|test|svc|[a-z]{2})(:\d+)?"
    r"|[a-z][a-z0-9.-]*:\d{2,5}"
)
_FILE_NAME = re.compile(r"[\w.-]+\.(bin|dat|db|json|pickle|sqlite3?|txt|ya?ml)")
# The words of which settings are made. `secret` is not among them, since people put it into their secrets.
_SETTING_WORD = re.compile(
    r"(aws|amazon|azure|gcp|gcloud|google|hashicorp|kubernetes|k8s|docker|vault|keyvault|secrets"
    r"|secretsmanager|manager|ssm|kms|parameter|store|storage|keyring|keychain|keystore|gnome|libsecret"
    r"|kwallet|onepassword|bitwarden|keycloak|okta|ldap|oauth|oidc|redis|valkey|memcached|postgres"
    r"|postgresql|mysql|sqlite|mongodb|dynamodb|firestore|elasticsearch|database|db|cache|file|files"
    r"|filesystem|disk|memory|in|env|environment|cookie|session|encrypted|plaintext|local|remote|system"
    r"|native|default|standard|strict|bcrypt|scrypt|argon|prod|production|staging|dev|development|test"
    r"|testing|admin|readonly|us|eu|europe|asia|east|west|north|south|central|backends?|providers?|client"
    r"|basic|post|id|name|tokens)\d*"
)
_WAY_TO_SIGN_IN = re.compile(r"[A-Za-z_]+(Credential|_credentials)")  # DefaultAzureCredential
_URL = re.compile(r"[a-z][a-z0-9+]*://\S+")
_EMAIL_OR_FILE = re.compile(r"[\w.+-]+@([A-Za-z0-9-]+\.)+[a-z]{2,}|[\w.-]+(/[\w.=-]+)+\.[a-z]{2,7}")
_PATH = re.compile(r"(~|\.{0,2})/[\w./~@ -]*")
_KEY_FILE = re.compile(r"[\w./-]+\.(json|pem|p8|p12|ya?ml)")
_USUAL_PATH = re.compile(
    r"(~|\.{1,2})/.*|/(app|config|data|etc|home|mnt|opt|root|run|secrets|srv|tmp|usr|var|Users)/.*"
    r"|.*\.(json|pem|key|txt|p8|p12|ya?ml|toml|env)"
)


@functools.lru_cache(4096)
def meaning_of(name: str) -> Meaning:
    words = _words_of(name)
    if _FOR_SOMETHING.search(words) and not _KNOWN_SETTING.search(words):
        return Meaning.AMBIGUOUS
    if name == "PWD" or _ABOUT_A_SECRET.search(words):
        return Meaning.ORDINARY
    if _PASSWORD.search(words):
        return Meaning.PASSWORD
    if _SECRET.search(words):
        return Meaning.SECRET
    has_strong_word = _STRONG_WORD.search(words)
    if not has_strong_word and not _VAGUE_WORD.search(words):
        return Meaning.ORDINARY
    if _PROBABLY_ABOUT_A_SECRET.search(words):
        return Meaning.UNLIKELY
    if has_strong_word:
        return Meaning.LIKELY
    return Meaning.UNLIKELY if _IDENTIFIER.search(words) else Meaning.DOUBTFUL


def names_a_secret_claim(name: str) -> bool:
    """Some providers put a user's API key in tokens. A claim has no other sign of that than its name."""
    return meaning_of(name) in (Meaning.PASSWORD, Meaning.SECRET, Meaning.LIKELY, Meaning.AMBIGUOUS)


def _words_of(name: str) -> str:
    return _WORD_BREAK.sub("_", name).strip("_").lower()


def is_secret(name: str, value: str, meaning: Meaning) -> bool:
    if meaning is Meaning.ORDINARY or _SWITCH.fullmatch(value) or _is_path(value, meaning):
        return False
    if meaning in (Meaning.SECRET, Meaning.PASSWORD):
        return True
    if _URL.fullmatch(value):  # A password or a key inside it is found separately.
        return any(map(LONG_RANDOM.fullmatch, re.split("[/?&=#]", value)))
    names_a_password = _PASSWORD_WORD.search(_words_of(name))
    if names_a_password and re.search(r"\d", value) and not value.isdigit():
        return True
    if _EMAIL_OR_FILE.fullmatch(value) or _WAY_TO_SIGN_IN.fullmatch(value):
        return False
    if meaning is Meaning.UNLIKELY:
        return _has_random_part(value)
    if meaning is Meaning.AMBIGUOUS and _reads_like_a_setting(value):
        return _has_random_part(value)
    if meaning is not Meaning.DOUBTFUL and len(value) >= (6 if names_a_password else 12):
        return True
    return _is_passphrase(name, value) or (len(value) >= 8 and not is_made_of_words(value))


def _reads_like_a_setting(value: str) -> bool:
    """Whether the value is a host or a file, or at least half of its words are such as `redis` or `prod`."""
    words = _words_of(value).split("_")
    known = [word for word in words if _SETTING_WORD.fullmatch(word)]
    return bool(_HOST.fullmatch(value) or _FILE_NAME.fullmatch(value)) or 2 * len(known) >= len(words)


def _is_passphrase(name: str, value: str) -> bool:
    """Whether the value is three words or more.

    Identifiers are joined by `_`, `.` or capitals too. So such a value counts only if the name is of a key,
    as `COOKIE_KEY` is and `KEY_COLUMN` is not, and none of its words is usual in settings.
    """
    if _PASSPHRASE.fullmatch(value):
        return True
    if not (_NAMES_A_KEY.search(_words_of(name)) and re.fullmatch(r"[\w.]+", value)):
        return False
    words = _words_of(value).split("_")
    if _reads_like_a_setting(value) or any(map(_SETTING_WORD.fullmatch, words)):
        return False
    return bool(_PASSPHRASE.fullmatch("-".join(words)))


def is_made_of_words(value: str) -> bool:
    """Such as `PROJ2024`, `customer_id` or `eu-west-1`, unlike what a program generates."""
    return all(map(_WORD.fullmatch, re.split(r"[-_./, ]", value)))


def _has_random_part(value: str) -> bool:
    if _UUID.fullmatch(value):
        return True
    parts = re.findall(r"[A-Za-z0-9]{8,}", value)
    return any(not _WORD.fullmatch(part) and not _WORD_WITH_NUMBER.fullmatch(part) for part in parts)


def _is_path(value: str, meaning: Meaning) -> bool:
    """A password, or a key in base64, may start with a slash too."""
    if not _PATH.fullmatch(value):
        is_file = meaning is not Meaning.PASSWORD and _KEY_FILE.fullmatch(value)
        return bool(is_file) and is_made_of_words(value)
    if _USUAL_PATH.fullmatch(value) and (meaning is not Meaning.PASSWORD or value.count("/") > 1):
        return True
    return os.path.exists(value)
