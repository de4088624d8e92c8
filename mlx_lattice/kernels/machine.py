"""What the operating system says of this machine."""

import platform
import subprocess
import sys

import mlx.core as mx


def sysctl(name: str) -> str:
    """A value from macOS's ``sysctl``, or the empty string if there is none by that name."""
    command = ["/usr/sbin/sysctl", "-n", name]
    return subprocess.run(command, capture_output=True, text=True, check=False).stdout.strip()


def chip() -> str:
    return str(mx.device_info(mx.Device(mx.cpu))["device_name"])


def operating_system() -> str:
    if sys.platform == "darwin":
        return f"macOS {platform.mac_ver()[0]}"
    return f"{platform.system()} {platform.release()}"
