"""The files that the commands read and write, and the older forms of those that the package stores."""
