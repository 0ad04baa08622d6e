"""Runs the LangChain example in docs/embeddings.md against the real daemon.

It runs as a script, inside a network namespace that has only loopback:

    langchain_example.py FOLDER MODEL PYTHON TABLE

PYTHON has LangChain, and TABLE is the file of cl100k_base. FOLDER gets `report.json`.
"""

import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from support.host import ROOT
from support.outside import bring_up_loopback
from support.serving import daemon

# tiktoken names an entry of its cache after this.
TABLE_URL = b"https://openaipublic.blob.core.windows.net/encodings/cl100k_base.tiktoken"


def main(folder, model, python, table):
    bring_up_loopback()
    shutil.copy(table, folder / hashlib.sha1(TABLE_URL).hexdigest())
    cache = {"TIKTOKEN_CACHE_DIR": str(folder)}
    example = re.search(r"```python\n(.*?)```", (ROOT / "docs/embeddings.md").read_text(), re.S)[1]
    with daemon(model, port=8080, env=os.environ | cache) as server:
        output = subprocess.check_output([python, "-c", example], env=cache, cwd=folder, text=True)
        (folder / "report.json").write_text(json.dumps({"output": output, "log": server.log()}))


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
