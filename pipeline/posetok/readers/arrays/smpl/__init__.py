"""Motion that is saved on SMPL's skeleton, but not as joint positions."""
