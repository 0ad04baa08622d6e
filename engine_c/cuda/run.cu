/* Submits a program's steps, and brings their results back. */
#include "cuda/call.cuh"

namespace {

size_t sampled_bytes(const step_plan &plan) {
    if (plan.end_op[-1].kind != LB_SAMPLE) return 0;
    return plan.output_count * sizeof(lb_sampled_token);
}

} // namespace

/* Walks the largest step without launching, so that an op beyond a GPU's limits fails at load. */
void Program::dry_run(const pass &p) {
    Step step = {};
    step.plan.row_count = spec.max_rows;
    step.plan.output_count = spec.max_outputs;
    step.plan.first_op = p.first_op;
    step.plan.end_op = p.end_op;
    step.sequence_count = spec.max_rows;
    Progress progress;
    progress.is_dry_run = true;
    launch_ops(*this, step, progress);
}

/* On the host, the tokens of a chain's steps lie one after another. */
void Program::start_download(const step_plan &plan) {
    const size_t bytes = sampled_bytes(plan);
    uint8_t *landing = sampled_on_host.get() + plan.link * bytes;
    if (bytes) gpu.copy(landing, sampled, bytes, cudaMemcpyDeviceToHost);
    experts.start_stats_download(gpu);
}

void Program::submit(const step_plan &plan) {
    experts.await_prefetch(gpu); /* A step that was refused half way may have left one. */
    const Step step = upload_step(*this, plan, nullptr);
    if (plan.awaited) must(cudaStreamWaitEvent(gpu.stream(), (cudaEvent_t)plan.awaited, 0));
    graphs.launch(*this, step);
    start_download(plan);
}

void Program::wait(const step_plan &plan) {
    if (!plan.link) gpu.wait(); /* This covers the step's links too. */
    const size_t bytes = sampled_bytes(plan);
    if (bytes) memcpy(plan.sampled, sampled_on_host.get() + plan.link * bytes, bytes);
    experts.publish_stats();
}

/* The step runs as a CUDA graph, or its small kernels would be timed waiting for the host. */
std::vector<lb_launch> Program::profile(const step_plan &plan) {
    if (experts.needs_host(plan)) throw Refusal("a step with unpinned experts cannot be profiled");
    experts.await_prefetch(gpu); /* A capture cannot wait for earlier work. */
    Timeline timeline;
    const GraphExec graph = capture(*this, upload_step(*this, plan, nullptr), &timeline);
    if (!graph) must(cudaErrorMemoryAllocation);
    must(cudaGraphUpload(graph.get(), gpu.stream()));
    must(cudaGraphLaunch(graph.get(), gpu.stream()));
    start_download(plan);
    wait(plan);
    for (size_t i = 0; i < timeline.launches.size(); i++)
        timeline.launches[i].seconds = seconds_between(timeline.events[i], timeline.events[i + 1]);
    return timeline.launches;
}

void Program::resample(const step_plan &plan, int output) {
    step_plan one_output = plan;
    one_output.outputs += output;
    one_output.output_count = 1;
    const Step step = upload_step(*this, one_output, nullptr);
    Progress progress;
    Call c(*this, plan.end_op[-1], step, progress);
    c.in[0].data = c.in[0][output];
    sample(c);
    start_download(one_output);
    wait(one_output);
}

/* A commit is not waited for, so the host goes on to the reply meanwhile. */
void Program::commit(const step_plan &plan, const int *draft_indices) {
    graphs.launch(*this, upload_step(*this, plan, draft_indices));
}
