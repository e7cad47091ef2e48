"""`verl-brorl prepare`: converts data sets to verl's format."""
