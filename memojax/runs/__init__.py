"""The run folder, the records of its stages, and the job that works in it. Nothing here knows a product."""
