/* Moves values between the stages of a pipeline. Consumer cards cannot reach each other's memory,
 * so they cross the host's. */
#include "cuda/call.cuh"

namespace {

void copy_rows(Call &c, Rows rows, cudaMemcpyKind kind) {
    if (c.progress.is_dry_run) return;
    float *on_host = handed_over(&c.program.owner, &c.op, &c.step.plan);
    const size_t bytes = sizeof(float) * c.rows * rows.width;
    if (kind == cudaMemcpyDeviceToHost) c.program.gpu.copy(on_host, rows.data, bytes, kind);
    else c.program.gpu.copy(rows.data, on_host, bytes, kind);
    c.note_in_timeline("hand_over");
}

} // namespace

void send_rows(Call &c) { copy_rows(c, c.in[0], cudaMemcpyDeviceToHost); }
void receive_rows(Call &c) { copy_rows(c, c.out[0], cudaMemcpyHostToDevice); }

cudaEvent_t Program::mark(int micro_batch) {
    Event &event = marks[micro_batch];
    if (!event) event = sync_event();
    must(cudaEventRecord(event.get(), gpu.stream()));
    return event.get();
}
