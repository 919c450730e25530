from mocap_files import bvh_text


def prepare(folder):
    (folder / "walk.bvh").write_text(bvh_text(frames=120)[0])
