"""The typed settings, and where their values come from. Nothing else reads the environment."""

from lucebox.settings.environment import read_environment
from lucebox.settings.load import config_path, load_settings
from lucebox.settings.needs import Need, warn_of_ignored
from lucebox.settings.schema import Effort, Settings, ToolFormat

__all__ = [
    "Effort",
    "Need",
    "Settings",
    "ToolFormat",
    "config_path",
    "load_settings",
    "read_environment",
    "warn_of_ignored",
]
