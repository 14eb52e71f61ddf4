"""The agent's side: from a batch of experience to a report."""
