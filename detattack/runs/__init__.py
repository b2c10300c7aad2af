"""Execution: the plan of a run, its identity and folder, and the work on its batches. Nothing here scores."""
