"""`posetok report`: a run's yield and quality on one page."""
