"""Playing a policy in an environment, to collect batches of experience."""
