"""The run loop for both tasks: conditions, files, resuming, ranks and reports."""
