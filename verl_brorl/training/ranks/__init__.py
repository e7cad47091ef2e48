"""What runs beside the model, on each GPU."""
