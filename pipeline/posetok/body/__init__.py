"""Skeletons: their tables, their kinematics, and how a source's joints map to them."""
