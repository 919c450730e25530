"""Blender and Khronos's validator, as judges of the files that posetok writes."""

import json
import os
import shutil
import subprocess

import numpy as np
import pytest

_IN_BLENDER = """
import bpy, json, numpy, sys
from io_anim_bvh import import_bvh
# Debian 12's Blender 3.4 uses a file mode and a name that its Python and numpy no longer have.
import_bvh.open = lambda path, mode: open(path)
numpy.bool = bool
for path in sys.argv[sys.argv.index("--") + 1:]:
    for thing in list(bpy.data.objects):
        bpy.data.objects.remove(thing)
    bpy.context.scene.render.fps = 30
    (bpy.ops.import_anim.bvh if path.endswith(".bvh") else bpy.ops.import_scene.gltf)(filepath=path)
    (rig,) = (thing for thing in bpy.data.objects if thing.type == "ARMATURE")
    first, last = map(round, rig.animation_data.action.frame_range)
    places = {bone.name: [] for bone in rig.pose.bones}
    for frame in range(first, last + 1):
        bpy.context.scene.frame_set(frame)
        for bone in rig.pose.bones:
            places[bone.name].append(list(rig.matrix_world @ bone.head))
    with open(path + ".json", "w") as file:
        json.dump(places, file)
"""

_VALIDATE = """
const data = new Uint8Array(require("fs").readFileSync(process.argv[1]));
require("gltf-validator").validateBytes(data).then(r => console.log(JSON.stringify(r.issues)));
"""


def _require(is_there, name):
    if not is_there and not os.environ.get("CI"):
        pytest.skip(f"{name} is not installed")


def in_blender(*paths):
    """For each file, its joints' places by name: (T, 3) with +y up."""
    _require(shutil.which("blender"), "Blender")
    script = ("--python-exit-code", "1", "--python-expr", _IN_BLENDER, "--", *paths)
    subprocess.run(["blender", "--background", "--factory-startup", *script], check=True)
    found = [json.loads(path.with_name(f"{path.name}.json").read_text()) for path in paths]
    return [{k: np.array(v)[:, [0, 2, 1]] * [1, 1, -1] for k, v in one.items()} for one in found]


def gltf_faults(path):
    """The validator's errors and warnings."""
    _require(shutil.which("npm"), "npm")
    modules = subprocess.check_output(["npm", "root", "-g"], text=True).strip()
    _require(os.path.isdir(f"{modules}/gltf-validator"), "gltf-validator")
    said = subprocess.check_output(
        ["node", "-e", _VALIDATE, path], env=os.environ | {"NODE_PATH": modules}
    )
    return [message for message in json.loads(said)["messages"] if message["severity"] <= 1]
