"""The trainer, the loss, the bounded driver stages, the reference reset and the metrics."""
