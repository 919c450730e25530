"""`posetok evaluate`: how generated motion compares with real motion."""
