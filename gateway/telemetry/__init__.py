"""Metrics, the audit log and traces."""
