"""`verl-brorl check`: finds what in a training file would crash a run or waste it."""
