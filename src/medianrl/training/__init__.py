"""Planning, the round loop, and what users call: train, Run, serve, join, certify and check."""
