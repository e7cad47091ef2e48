"""BroRL and RL-PLUS for verl."""
