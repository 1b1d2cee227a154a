"""Plain torch: norms, the spike test, snapshots, tracing and comparison against noise."""
