"""What faces the network: the MCP endpoint, the session adapter and the admin port."""
