from . import settings
from .patching.installer import Installer
from .patching.table import PATCHES

_installer = Installer(PATCHES)
configure = on_failure = patience = None
status = _installer.status


def install() -> None:
    settings.load()
    _installer.install(settings.current.disable)


def uninstall() -> None:
    _installer.uninstall("uninstall() was called")
