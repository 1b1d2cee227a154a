"""What a run leaves on disk: events, metrics, the summary and incident bundles.

The run `folder` is the one full record. The `console`, W&B and other `views` only show what was written there.
"""
