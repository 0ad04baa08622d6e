/* Walks a program's ops, and keeps the launches of small steps as CUDA graphs. */
#include "cuda/call.cuh"

namespace {

constexpr int MAX_GRAPH_ROWS = 2 * LB_MAX_DRAFTS; /* larger steps hide the cost of launching */
constexpr size_t MAX_GRAPHS = 96;

Op *implementation(lb_op_kind kind) {
    switch (kind) {
    case LB_EMBED: return embed;
    case LB_RMS_NORM: return rms_norm;
    case LB_MATMUL: return matmul;
    case LB_GLU: return glu;
    case LB_ROUTE: return route;
    case LB_EXPERTS: return experts;
    case LB_HEAD_MATMUL: return head_matmul;
    case LB_TOP_K: return top_k;
    case LB_PAIR_SCORES: return pair_scores;
    case LB_SLICE: return slice;
    case LB_CONCAT: return concat;
    case LB_ADD: return add;
    case LB_BIAS: return bias;
    case LB_SCALE: return scale;
    case LB_MUL_ACT: return mul_act;
    case LB_SOFTCAP: return softcap;
    case LB_POSITION_SCALE: return position_scale;
    case LB_ROPE_ANGLES: return rope_angles;
    case LB_ROPE: return rope;
    case LB_STORE_KV: return store_kv;
    case LB_ATTENTION: return attention;
    case LB_RANK_BLOCKS: return rank_blocks;
    case LB_SALIENCE: return salience;
    case LB_CONV: return conv;
    case LB_DYNAMIC_CONV: return dynamic_conv;
    case LB_GATED_DELTA_NET: return gated_delta_net;
    case LB_READ_STATE: return read_state;
    case LB_SELECT: return select_outputs;
    case LB_SAMPLE: return sample;
    case LB_INPUT: return read_input;
    case LB_OUTPUT: return leave_in_buffer;
    case LB_OP_COUNT: break;
    }
    return nullptr;
}

Call call_for(Program &program, const lb_op &op, const Step &step, Progress &progress) {
    Call c = {program, op, step, progress};
    c.rows = is_selected(&program.spec, &op) ? step.plan.output_count : step.plan.row_count;
    for (int i = 0; i < LB_OPERANDS; i++) {
        if (op.in[i] != LB_NONE) c.in[i] = program.buffers[op.in[i]];
        if (op.out[i] != LB_NONE) c.out[i] = program.buffers[op.out[i]];
        if (op.weights[i] && !op.weights[i]->data && !progress.is_dry_run)
            throw Refusal("the weights are not loaded");
    }
    return c;
}

/* Saves the op's inputs for each draft row or, in a commit, restores them. */
void save_or_restore_drafts(Call &c) {
    const Rows saved = c.program.saved_inputs[&c.op - c.program.spec.ops];
    const Rows first = c.in[0];
    const Rows second = c.in[1];
    const Rows third = c.in[2];
    const row_place *places = c.step.plan.places;
    const int *committed = c.step.draft_indices;
    c.each_value(saved.width, [=] __device__(int row, int i) {
        const int in_second = i - first.width;
        const int in_third = in_second - second.width;
        float *live;
        if (in_second < 0) live = first[row] + i;
        else if (in_third < 0) live = second[row] + in_second;
        else live = third[row] + in_third;

        if (committed) *live = saved[committed[row]][i];
        else if (places[row].draft_index != LB_NONE) saved[places[row].draft_index][i] = *live;
    });
}

void launch_ops(Program &program, const Step &step, Progress progress = {}) {
    const bool is_commit = step.draft_indices != nullptr;
    for (const lb_op *op = step.plan.first_op; op < step.plan.end_op; op++) {
        if (is_commit && !writes_cache(op)) continue;
        Call c = call_for(program, *op, step, progress);
        if (writes_cache(op) && (is_commit || step.has_drafts)) save_or_restore_drafts(c);
        if (c.rows) implementation((lb_op_kind)op->kind)(c);
    }
}

/* Returns the step's launches as a CUDA graph, or null if there is no memory for one. */
GraphExec capture(Program &program, const Step &step, Timeline *timeline = nullptr) {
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

void Program::launch(const Step &step) {
    const step_plan &plan = step.plan;
    const bool is_one_op = plan.end_op - plan.first_op == 1;
    if (plan.row_count > MAX_GRAPH_ROWS || is_one_op) return launch_ops(*this, step);

    const StepShape shape = {plan.first_op,
                             plan.end_op,
                             plan.row_count,
                             plan.output_count,
                             step.sequence_count,
                             step.has_drafts,
                             step.draft_indices != nullptr};
    const bool are_stale = weight_releases_seen != gpu.weight_releases;
    const bool is_full = graphs.size() == MAX_GRAPHS && !graphs.count(shape);
    if (are_stale || is_full) {
        gpu.wait(); /* a commit may still be running from one of the graphs */
        graphs.clear();
    }
    weight_releases_seen = gpu.weight_releases;
    if (!graphs.count(shape)) graphs.emplace(shape, capture(*this, step));
    if (graphs[shape]) must(cudaGraphLaunch(graphs[shape].get(), gpu.stream()));
    else launch_ops(*this, step);
}

void Program::start_token_download(const step_plan &plan) {
    const size_t bytes = sampled_bytes(plan);
    if (bytes) gpu.copy(sampled_on_host.get(), sampled, bytes, cudaMemcpyDeviceToHost);
}

void Program::submit(const step_plan &plan) {
    launch(upload_step(*this, plan, nullptr));
    start_token_download(plan);
}

void Program::wait(const step_plan &plan) {
    gpu.wait();
    const size_t bytes = sampled_bytes(plan);
    if (bytes) memcpy(plan.sampled, sampled_on_host.get(), bytes);
}

/* The step runs as a CUDA graph, or its small kernels would be timed waiting for the host. */
std::vector<lb_launch> Program::profile(const step_plan &plan) {
    Timeline timeline;
    const GraphExec graph = capture(*this, upload_step(*this, plan, nullptr), &timeline);
    if (!graph) must(cudaErrorMemoryAllocation);
    must(cudaGraphUpload(graph.get(), gpu.stream()));
    must(cudaGraphLaunch(graph.get(), gpu.stream()));
    start_token_download(plan);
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
    Call c = call_for(*this, plan.end_op[-1], step, progress);
    c.in[0].data = c.in[0][output];
    sample(c);
    start_token_download(one_output);
    wait(one_output);
}

/* A commit is not waited for, so the host goes on to the reply meanwhile. */
void Program::commit(const step_plan &plan, const int *draft_indices) {
    launch(upload_step(*this, plan, draft_indices));
}
