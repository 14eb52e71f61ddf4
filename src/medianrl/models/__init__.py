"""What maps observations to actions."""
