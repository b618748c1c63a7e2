"""Instances of backends, their transports and their catalogs. Never sees a client's token."""
