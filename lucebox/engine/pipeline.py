"""Joins the stages of a split pass."""

from typing import Any

from lucebox.engine.batch import NativeBatch
from lucebox.engine.native import Handle, checked, lib
from lucebox.engine.stage import Stage


class Pipeline:
    """Takes steps as its last stage does, but runs that stage's first pass after the others'."""

    def __init__(self, stages: list[Stage], micro_batch: int) -> None:
        handles = [stage.handle for stage in stages]
        pointers = [handle.pointer for handle in handles]
        pointer = lib.lb_pipeline_create(pointers, len(pointers), micro_batch)
        self.handle = Handle("program", pointer, lib.lb_pipeline_destroy, handles)

    def submit(self, batch: NativeBatch, results: Any) -> None:
        checked(lib.lb_pipeline_submit(self.handle.pointer, batch.pointer, results))

    def wait(self) -> None:
        checked(lib.lb_pipeline_wait(self.handle.pointer))
