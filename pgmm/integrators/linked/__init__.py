"""Effects that do not fall into small independent clusters: nested and crossed ones."""
