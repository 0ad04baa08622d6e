import os
import shutil
import subprocess
from pathlib import Path

ROOT = Path(__file__).parent.parent


def test_a_missing_compiler_is_one_line(tmp_path):
    launcher = shutil.copy(ROOT / "lucebox.sh", tmp_path)
    (tmp_path / "share").symlink_to(ROOT / "share")
    result = subprocess.run(
        [launcher, "serve"], env=os.environ | {"CC": "absent-cc"}, capture_output=True, text=True
    )
    assert result.returncode == 1 and result.stderr.count("\n") == 1
    assert "the C compiler 'absent-cc' was not found" in result.stderr
