"""How a request reaches the agents: in this process, on Ray, or over gRPC."""
