"""What the papers say: one image's algorithm, stated as a job."""
