"""MCP messages, errors and framing. No I/O, and no imports from the rest of the gateway."""
