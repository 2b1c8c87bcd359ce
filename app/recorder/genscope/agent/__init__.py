"""Debugging from code: `genscope.open` and `genscope.diff`, and the MCP server that offers the same to agents."""
