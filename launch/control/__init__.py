"""What supervisor, agents and ranks share: messages, environment, signals and exit statuses."""
