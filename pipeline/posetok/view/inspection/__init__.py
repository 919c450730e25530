"""A close look at one file: what it holds, what each step does to it, and pictures."""
