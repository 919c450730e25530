"""Motion of a skeleton that a file or a body describes: glTF, FBX and a robot's joint angles."""
