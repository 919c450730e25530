"""The files of motion-capture systems: how BVH and C3D are laid out."""
