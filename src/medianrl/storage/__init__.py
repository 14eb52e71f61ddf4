"""The run folder, policy files and exports."""
