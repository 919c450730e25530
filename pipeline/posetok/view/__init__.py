"""What people look at: `inspect`, `report` and `evaluate`."""
