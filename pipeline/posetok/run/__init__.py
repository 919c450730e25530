"""Plans, the worker, commits and receipts."""
