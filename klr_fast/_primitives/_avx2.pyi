from klr_fast._primitives._baseline import *  # noqa: F403
