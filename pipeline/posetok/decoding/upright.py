from posetok.pose.geometry import turned as upright
from posetok.run.audit import stated_up

__all__ = ["stated_up", "upright"]
