"""Install OpenCV if this Python has none. ComfyUI Manager runs this script after installing requirements.txt.

OpenCV cannot be listed in requirements.txt: its four distributions all write the `cv2` directory, so installing one
overwrites the one that another node pack depends on.
"""

import subprocess
import sys
from importlib import metadata, util

if __name__ == "__main__" and util.find_spec("cv2") is None:
    # Manager depends on uv, so an environment without pip has uv.
    installer = ["pip", "install"] if util.find_spec("pip") else ["uv", "pip", "install"]
    # Pinning NumPy makes the resolver select an OpenCV release that accepts the installed version.
    requirements = ["opencv-python-headless", f"numpy=={metadata.version('numpy')}"]
    sys.exit(subprocess.run([sys.executable, "-m", *installer, *requirements]).returncode)
