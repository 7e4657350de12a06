"""One module for each compiler, and the deployable folder that they all write."""
