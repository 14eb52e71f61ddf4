"""The server's side: from reports to a step. It sees nothing but reports, and does no I/O."""
