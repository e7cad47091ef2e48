"""What the driver does in a step and in a validation."""
