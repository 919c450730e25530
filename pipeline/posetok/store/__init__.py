"""posetok's own frame, window and token records, as JSONL and Parquet."""
