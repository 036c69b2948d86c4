"""Crisis logistics: route freight through a network under disruption."""
