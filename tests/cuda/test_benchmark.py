import re
import runpy

from lucebox.host.catalogue import QWEN_27B
from support.host import ROOT

NARROW = {"hidden_size": 256, "intermediate_size": 256, "vocab_size": 320}
FEW_HEADS = {"num_attention_heads": 6, "num_key_value_heads": 1}
FEW_STATES = {"linear_num_key_heads": 1, "linear_num_value_heads": 3}


def test_it_runs_on_a_narrow_model(gpu, capsys):
    main = runpy.run_path(ROOT / "benchmarks/gpu.py")["main"]
    words = [gpu, "--layers=4", "--prompt=16", "--runs=1", "--bandwidth=100000"]
    main(words, QWEN_27B | NARROW | FEW_HEADS | FEW_STATES)
    assert re.search(r"(?s)4 layers.*85%: MISSED.*16 rows take \d", capsys.readouterr().out)
