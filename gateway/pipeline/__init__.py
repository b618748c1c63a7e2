"""The ordered steps of one request."""
