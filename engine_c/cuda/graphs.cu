#include "cuda/graphs.cuh"

#include "cuda/call.cuh"

namespace {

constexpr int MAX_GRAPH_ROWS = 2 * LB_MAX_DRAFTS; /* larger steps hide the cost of launching */
constexpr size_t MAX_GRAPHS = 96;

} // namespace

GraphExec capture(Program &program, const Step &step, Timeline *timeline) {
    const cudaStream_t stream = program.gpu.stream();
    const auto end_capture = [=] {
        cudaGraph_t graph;
        must(cudaStreamEndCapture(stream, &graph));
        return Owned<cudaGraph_t, cudaGraphDestroy>(graph);
    };
    must(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal));
    try {
        if (timeline) timeline->mark(program.gpu);
        Progress progress;
        progress.timeline = timeline;
        launch_ops(program, step, progress);
    } catch (const Refusal &) {
        end_capture();
        throw;
    }
    cudaGraphExec_t graph = nullptr;
    const cudaError_t error = cudaGraphInstantiateWithFlags(&graph, end_capture().get(), 0);
    if (error == cudaErrorMemoryAllocation) {
        cudaGetLastError();
        return nullptr;
    }
    must(error);
    return GraphExec(graph);
}

void GraphCache::launch(Program &program, const Step &step) {
    const Gpu &gpu = program.gpu;
    const step_plan &plan = step.plan;
    const bool is_one_op = plan.end_op - plan.first_op == 1;
    if (plan.row_count > MAX_GRAPH_ROWS || is_one_op) return launch_ops(program, step);

    const StepShape shape = {plan.first_op,
                             plan.end_op,
                             plan.row_count,
                             plan.output_count,
                             step.sequence_count,
                             step.has_drafts,
                             step.draft_indices != nullptr};
    std::vector<uintptr_t> now(gpu.chosen, gpu.chosen + LB_KNOB_COUNT);
    for (int i = 0; i < program.spec.op_count; i++)
        if (const lb_tensor *weight = program.spec.ops[i].weights[0])
            now.push_back((uintptr_t)weight->data);
    const bool are_stale = !graphs.empty() && now != captured_with;
    const bool is_full = graphs.size() == MAX_GRAPHS && !graphs.count(shape);
    if (are_stale || is_full) {
        gpu.wait(); /* a commit may still be running from one of the graphs */
        graphs.clear();
    }
    captured_with = now;
    if (!graphs.count(shape)) graphs.emplace(shape, capture(program, step));
    if (graphs[shape]) must(cudaGraphLaunch(graphs[shape].get(), gpu.stream()));
    else launch_ops(program, step);
}
