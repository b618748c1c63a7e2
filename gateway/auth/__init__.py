"""Tokens to principals, and the gateway's own credentials for backends."""
