"""Instantiate the arm that a config names, and hash its source."""

import sys
from importlib import import_module
from modulefinder import ModuleFinder
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from igl.errors import IGLConfigError, format_error
from igl.store.hashing import hash_file, hash_json

if TYPE_CHECKING:
    from igl.arms import Arm

_imported_hashes: dict[str, dict[str, str]] = {}  # by arm module, as they were at its import


def get_import_root(module_name: str) -> Path | None:
    """The entry of `sys.path` that a user's imported module came from; None for igl's own."""
    if module_name.startswith("igl."):
        return None
    if (file := getattr(sys.modules[module_name], "__file__", None)) is None:
        raise IGLConfigError(f"put the arm of {module_name} in a .py file, so that jobs can import it")
    return Path(file).absolute().parents[module_name.count(".") + (Path(file).name == "__init__.py")]


def _is_installed(directory: Path) -> bool:
    is_standard = directory.is_relative_to(Path(sys.base_prefix, "lib"))
    return is_standard or directory.name in ("site-packages", "dist-packages")


def find_source_files(module_name: str) -> dict[str, Path]:
    """By module name: a user's module, its packages, and all that they import from the user's directories."""
    if (root := get_import_root(module_name)) is None:
        return {}
    is_installed = _is_installed(root)
    entries = [root, *(path for entry in sys.path if not _is_installed(path := Path(entry).absolute()))]

    class UserModuleFinder(ModuleFinder):
        def find_module(self, name: str, path: Any, parent: Any = None) -> Any:
            if parent is None and (name == "igl" or (is_installed and name != module_name.split(".")[0])):
                raise ImportError(name)
            return super().find_module(name, path, parent)

    finder = UserModuleFinder(list(map(str, entries)))
    if module_name == "__main__":
        finder.run_script(str(sys.modules[module_name].__file__))
    else:
        finder.import_hook(module_name)
    files = {name: str(vars(module)["__file__"]) for name, module in finder.modules.items()}
    return {name: Path(file) for name, file in files.items() if file.endswith(".py")}


def hash_arm_code(arm: "Arm") -> str:
    """A hash of the arm's `version` and, for a user's arm, of its source files by relative path."""
    files = find_source_files(type(arm).__module__).items()
    suffixes = {name: "/__init__.py" if path.stem == "__init__" else ".py" for name, path in files}
    suffixes["__main__"] = ""
    hashes = {name.replace(".", "/") + suffixes[name]: hash_file(path) for name, path in files}
    return hash_json(arm.version, hashes)


def _import_current_source(name: str) -> ModuleType:
    """A notebook may hold a module from before an edit, whose results would get the new source's key."""
    was_imported, module = name in sys.modules, import_module(name)
    if name == "__main__" or not getattr(module, "__file__", None) or (root := get_import_root(name)) is None:
        return module
    files = find_source_files(name)
    hashes = {other: hash_file(path) for other, path in files.items()}
    if was_imported and _imported_hashes.get(name) != hashes:
        for other, path in files.items():
            if path.is_relative_to(root) or _imported_hashes.get(name, hashes).get(other) != hashes[other]:
                sys.modules.pop(other, None)
    _imported_hashes[name] = hashes
    return import_module(name)


def instantiate_arm(settings: dict[str, Any]) -> "Arm":
    """The arm of a config's `arm` section, from its source as it is on disk. Raises `IGLConfigError`."""
    from igl.arms import Arm

    module_name, _, name = (target := settings["_target_"]).rpartition(".")
    try:
        arm_class = getattr(_import_current_source(module_name), name)
    except Exception as error:
        remedy = "install its module, or put it in the --config-dir directory"
        raise IGLConfigError(f"cannot import the arm {target} ({format_error(error)}): {remedy}") from error
    if not (isinstance(arm_class, type) and issubclass(arm_class, Arm)):
        raise IGLConfigError(f"{target} is not a subclass of igl.arms.Arm")
    try:
        return arm_class(**{k: v for k, v in settings.items() if k not in ("_target_", "n_fit")})
    except TypeError as error:
        raise IGLConfigError(f"the settings of the arm {target} do not match its class: {error}") from error
