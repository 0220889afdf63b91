"""A virtual environment like a ComfyUI user's, built without installing PyTorch again."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name


def read_requirements(directory):
    lines = [line.partition("#")[0].strip() for line in (directory / "requirements.txt").read_text().splitlines()]
    return [Requirement(line) for line in lines if line]


def find_distributions(requirements):
    """Return the installed distributions that `requirements` need, directly or indirectly, by canonical name."""
    installed = {canonicalize_name(distribution.name): distribution for distribution in metadata.distributions()}
    visited = set()
    pending = list(requirements)
    while pending:
        requirement = pending.pop()
        name = canonicalize_name(requirement.name)
        for extra in ["", *requirement.extras]:
            if name in installed and (name, extra) not in visited:
                visited.add((name, extra))
                dependencies = map(Requirement, installed[name].requires or [])
                pending += [item for item in dependencies if not item.marker or item.marker.evaluate({"extra": extra})]
    return {name: installed[name] for name, _ in visited}


class UserEnvironment:
    def __init__(self, directory, distributions):
        """Create the environment, with links to the files of `distributions`."""
        venv.create(directory, symlinks=True)
        self.python = directory / "bin/python"
        self.site_directory = Path(sysconfig.get_path("purelib", "venv", {"base": directory}))
        sources = {
            Path(distribution.locate_file(file.parts[0]))
            for distribution in distributions
            for file in distribution.files
            if file.parts[0] not in ("..", "__pycache__")
        }
        for source in sources:
            # Each file has its own link. Through a link to a directory, an upgrade would delete the original files.
            if source.is_dir():
                shutil.copytree(source, self.site_directory / source.name, copy_function=os.symlink)
            else:
                (self.site_directory / source.name).symlink_to(source)
        (directory / "bin/uv").symlink_to(Path(sys.executable).with_name("uv"))
        self.variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        self.variables["VIRTUAL_ENV"] = str(directory)

    def run_python(self, *arguments):
        """Return the standard output of this environment's interpreter."""
        command = [self.python, *arguments]
        return subprocess.run(command, env=self.variables, stdout=subprocess.PIPE, text=True, check=True).stdout

    def run_uv_pip(self, *arguments):
        self.run_python("-m", "uv", "pip", *arguments, "--quiet")

    def get_versions(self):
        distributions = metadata.distributions(path=[str(self.site_directory)])
        return {canonicalize_name(distribution.name): distribution.version for distribution in distributions}
