"""Agents on other machines, none of them trusted, over gRPC with mutual TLS. docs/reference/fleet.md describes it."""
