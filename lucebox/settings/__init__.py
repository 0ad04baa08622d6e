"""Every setting, typed, and where its value comes from. Nothing else reads the environment."""

from lucebox.settings.environment import Process
from lucebox.settings.load import config_path, load_settings
from lucebox.settings.schema import Effort, Settings, ToolFormat

__all__ = ["Effort", "Process", "Settings", "ToolFormat", "config_path", "load_settings"]
