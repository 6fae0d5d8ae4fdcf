"""Which positions belong together: rows of a padded batch, segments, or shards of either."""
