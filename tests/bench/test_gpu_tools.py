"""The parts of the GPU benchmarks that need neither a GPU nor its emulator."""

import pytest
from goals import describe, standings
from hot_loops import MMAS, hot_loops, readable_name

from lucebox.engine import WeightType

# An outer loop holds a copying loop, and a loop of mmas with two ways back. The rare path at the
# end leaves that loop and comes back to it.
DISASSEMBLY = """
    /*0000*/       MOV R1, c[0x0][0x28] ;
    /*0010*/   @P3 EXIT ;
    /*0020*/       LDG.E.128 R4, [R2.64] ;
    /*0030*/   @P0 BRA 0x20 ;
    /*0040*/       LDGSTS.E.BYPASS.LTC128B.128 [R3], [R2.64] ;
    /*0050*/       BRA.DIV ~URZ, 0xd0 ;
    /*0060*/       SHFL.BFLY PT, R0, R1, 0x10, 0x1f ;
    /*0070*/ @!P1  LDG.E.U16.CONSTANT R5, [R2.64+0x10] ;
    /*0080*/       IMMA.16832.S8.S8 R8, R4.ROW, R6.COL, RZ ;
    /*0090*/   @P2 BRA 0x40 ;
    /*00a0*/       IMMA.16832.S8.S8 R8, R4.ROW, R6.COL, R8 ;
    /*00b0*/       BRA.U !UP1, 0x40 ;
    /*00c0*/       BRA 0x10 ;
    /*00d0*/       BRA 0x70 ;
    /*00e0*/       BRA 0xe0;
"""


def test_the_hot_loop_is_the_innermost_with_an_mma():
    (loop,) = hot_loops(DISASSEMBLY)
    assert (len(loop.instructions), loop.count_of(MMAS), loop.loaded_bytes) == (8, 2, 32 * 18)
    (loop,) = hot_loops(DISASSEMBLY.replace("IMMA", "FFMA"))
    assert len(loop.instructions) == 8


def test_a_matmul_is_named_by_its_weight_type():
    demangled = f"void (anonymous namespace)::gemv<{WeightType.Q6_K.code}, 2>(MatmulArgs)"
    assert readable_name(demangled) == "gemv<Q6_K, 2>"


@pytest.mark.parametrize(
    ("card", "layers", "verdicts"),
    [
        ("NVIDIA GeForce RTX 3090", 64, ["met", "MISSED", "met", "MISSED"]),
        ("NVIDIA GeForce RTX 3090", 32, ["met", "MISSED"]),
        ("NVIDIA GeForce RTX 3090 Ti", 64, ["met", "MISSED"]),
        ("NVIDIA H100 80GB HBM3", 64, ["MISSED", "MISSED", "MISSED"]),
    ],
)
def test_a_run_is_held_to_the_goals_for_its_card(card, layers, verdicts):
    figures = {
        "decode_share_of_read": 0.86,
        "verify_over_decode": {"16": 1.31},
        "decode_tokens_per_s": 50,
        "prefill_tokens_per_s": 1900,
    }
    results = {"card": card, "layers": layers, "depths": {"512": figures}}
    lines = [describe(standing) for standing in standings("27b", results)]
    assert [line.split(":")[0].removeprefix("goal ") for line in lines] == verdicts
