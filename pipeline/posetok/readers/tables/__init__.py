"""Motion that is saved as rows: CSV, TRC, JSON and Parquet.

Each format's module gives `Table`s. `rows` finds the poses in them, and `gather` sorts them
into a clip for each video and person.
"""
