"""From a source's points to a body's joints, and whether they look like a person."""
