"""What a run remembers of its problems. It needs only numpy, so training and the commands read it alike."""
