"""Lightning callbacks, one per file, and the step they share."""
