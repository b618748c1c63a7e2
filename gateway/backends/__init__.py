"""Instances of backends, their adapters and their transports. Never sees a client's token."""
