"""Views of run folders: the report page, the comparison and the W&B workspace."""
