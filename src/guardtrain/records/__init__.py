"""What a run leaves on disk: events, metrics, the summary and incident bundles."""
