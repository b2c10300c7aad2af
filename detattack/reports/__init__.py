"""What a reader gets: report.json and the files beside it, the page, and the terminal's table."""
