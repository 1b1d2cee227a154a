"""Recording what a module computed, and comparing that with another implementation or precision."""
