"""What follows a failed audit: `clean` takes private text out of its corpus, and `repair` out of its model."""
