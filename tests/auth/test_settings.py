import pytest

from gateway.config.reader import ConfigError
from tests.auth.issuer import CLIENT

A = {"issuer": "https://a.example.com", "tenant": "a"}
B = {"issuer": "https://b.example.com", "tenant": "b"}
LOCAL = {"issuer": "local"}


@pytest.mark.parametrize(
    ("issuers", "message"),
    [
        ([], "cannot be switched off"),
        ([A | {"issuer": "http://a.example.com"}], "must be https"),
        ([A | {"issuer": "https://a.example.com/.well-known/openid-configuration"}], "the issuer itself"),
        ([A | {"jwks_uri": "http://a.example.com/keys"}], "must be https"),
        ([{"issuer": "https://a.example.com"}], "give `tenant`"),
        ([A | {"tenants": ["x"]}], "either `tenant` or `tenants`"),
        ([A | {"preset": "keycloack"}], "did you mean 'keycloak'"),
        ([A | {"audience": []}], "audience: is empty"),
        ([A | {"audience": ""}], "audience: needs 1 to"),
        ([A | {"require": {"groups": []}}], "groups: is empty"),
        ([A | {"require": {"scopes": "read write"}}], "not one scope"),
        ([A | {"ca": "missing.pem"}], "missing.pem is not a file"),
        ([LOCAL | {"jwks_uri": "https://a.example.com"}], "does not go with `issuer: local`"),
        ([A, LOCAL], "local must name its `tenant`"),
        ([A, B | {"tenant": "a"}], "'a' belongs to both"),
        ([A, A | {"tenant": "b"}], "listed twice"),
        ([A | {"introspection": CLIENT}, B | {"introspection": CLIENT}], "only one issuer"),
    ],
)
def test_a_faulty_issuer_is_named(configure, issuers, message):
    with pytest.raises(ConfigError, match=rf"gateway.yaml:\d+: issuers.*{message}"):
        configure(*issuers)


EXCHANGE = {"type": "token_exchange", **CLIENT}


@pytest.mark.parametrize(
    ("issuers", "backend", "message"),
    [
        ([LOCAL], {"auth": EXCHANGE}, "`auth.issuer` must name"),
        ([A, B], {"auth": EXCHANGE}, "`auth.issuer` must name"),
        ([A], {"auth": EXCHANGE | {"issuer": B["issuer"]}}, "`auth.issuer` must name"),
        ([A], {"auth": EXCHANGE | {"token_endpoint": B["issuer"]}}, "unknown key 'token_endpoint'"),
        ([A], {"auth": EXCHANGE, "isolation": "tenant"}, "needs `isolation: user`"),
        ([A], {"auth": EXCHANGE, "headers": {"authorization": "x"}}, "already set by `auth`"),
        ([A], {"auth": {"type": "on_behalf_of", **CLIENT}}, "`scopes` is missing"),
        ([A], {"auth": {"type": "client_credentials", **CLIENT}}, "`token_endpoint` is missing"),
        ([A], {"auth": {"type": "passthrough"}}, "'passthrough' is not valid"),
        ([A], {"auth": {"type": "assertion", "ttl": "1d"}}, "between 2s and 1h"),
        ([A], {"auth": {"type": "assertion", "header": "Host"}}, "starts with X-"),
    ],
)
def test_a_faulty_credential_is_named(configure, issuers, backend, message):
    with pytest.raises(ConfigError, match=message):
        configure(*issuers, backends={"crm": {"url": "https://crm.example.com/mcp"} | backend})
