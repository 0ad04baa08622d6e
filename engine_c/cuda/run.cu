/* Walks a program's ops, and keeps the launches of small steps as graphs. */
#include "cuda/call.cuh"

namespace {

constexpr int GRAPH_ROWS = 2 * LB_MAX_DRAFTS; /* larger steps outlast their launches */
constexpr size_t MOST_GRAPHS = 96;

Op *implementation(lb_op_kind kind) {
    switch (kind) {
    case LB_EMBED: return embed;
    case LB_RMS_NORM: return rms_norm;
    case LB_MATMUL: return matmul;
    case LB_GLU: return gated;
    case LB_ROUTE: return route;
    case LB_EXPERTS: return experts;
    case LB_ADD: return add;
    case LB_BIAS: return bias;
    case LB_SCALE: return scale;
    case LB_MUL_ACT: return gate;
    case LB_SOFTCAP: return softcap;
    case LB_ROPE_ANGLES: return angles;
    case LB_ROPE: return rope;
    case LB_STORE_KV: return store_kv;
    case LB_ATTENTION: return attention;
    case LB_RANK_BLOCKS: return rank_blocks;
    case LB_SALIENCE: return salience;
    case LB_CONV: return conv;
    case LB_GATED_DELTA_NET: return delta;
    case LB_READ_STATE: return recall;
    case LB_SELECT: return select_outputs;
    case LB_SAMPLE: return sample;
    case LB_OP_COUNT: break;
    }
    return nullptr;
}

Call call_for(Program &program, const lb_op &op, const Step &step, Progress &progress) {
    Call c = {program, op, step, progress};
    const int leading = op.out[0] != LB_NONE ? op.out[0] : op.in[0];
    c.rows = program.spec.buffers[leading].selected ? step.plan.output_count : step.plan.row_count;
    for (int i = 0; i < LB_OPERANDS; i++) {
        if (op.in[i] != LB_NONE) c.in[i] = program.buffers[op.in[i]];
        if (op.out[i] != LB_NONE) c.out[i] = program.buffers[op.out[i]];
        if (op.weights[i] && !op.weights[i]->data && !progress.is_rehearsal)
            throw Refusal("the weights are not loaded");
    }
    return c;
}

/* Copies the inputs of drafts to the op's log or, in a commit, back. */
void exchange_log(Call &c) {
    const Rows log = c.program.logs[&c.op - c.program.spec.ops], a = c.in[0], b = c.in[1],
               d = c.in[2];
    const row_place *places = c.step.plan.places;
    const int *committed = c.step.draft_slots;
    c.each_value(log.width, [=] __device__(int row, int i) {
        const int j = i - a.width, k = j - b.width;
        float *live = j < 0 ? a[row] + i : k < 0 ? b[row] + j : d[row] + k;
        if (committed) *live = log[committed[row]][i];
        else if (places[row].draft_slot != LB_NONE) log[places[row].draft_slot][i] = *live;
    });
}

void walk(Program &program, const Step &step, Progress progress = {}) {
    const bool is_commit = step.draft_slots;
    for (const lb_op *op = step.plan.first_op; op < step.plan.end_op; op++) {
        if (is_commit && !writes_memory(op)) continue;
        Call c = call_for(program, *op, step, progress);
        if (writes_memory(op) && (is_commit || step.has_drafts)) exchange_log(c);
        if (c.rows) implementation((lb_op_kind)op->kind)(c);
    }
}

Owned<cudaGraphExec_t, cudaGraphExecDestroy> record(Program &program, const Step &step,
                                                    Timeline *timeline = nullptr) {
    const cudaStream_t stream = program.gpu.stream();
    const auto end = [=] {
        cudaGraph_t graph;
        must(cudaStreamEndCapture(stream, &graph));
        return Owned<cudaGraph_t, cudaGraphDestroy>(graph);
    };
    must(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal));
    try {
        if (timeline) timeline->mark(program.gpu);
        walk(program, step, {false, nullptr, timeline});
    } catch (const Refusal &) {
        end();
        throw;
    }
    cudaGraphExec_t ready = nullptr;
    const cudaError_t error = cudaGraphInstantiateWithFlags(&ready, end().get(), 0);
    if (error == cudaErrorMemoryAllocation) cudaGetLastError(); /* plain launches will do */
    else must(error);
    return Owned<cudaGraphExec_t, cudaGraphExecDestroy>(error == cudaSuccess ? ready : nullptr);
}

} // namespace

void Program::rehearse(const pass &p) {
    Step step = {};
    step.plan.row_count = step.sequence_count = spec.max_rows;
    step.plan.output_count = spec.max_outputs;
    step.plan.first_op = p.first_op;
    step.plan.end_op = p.end_op;
    walk(*this, step, {true});
}

void Program::launch(const Step &step) {
    const step_plan &s = step.plan;
    if (s.row_count > GRAPH_ROWS || s.end_op - s.first_op == 1) return walk(*this, step);
    const StepShape shape = {s.first_op,
                             s.end_op,
                             s.row_count,
                             s.output_count,
                             step.sequence_count,
                             step.has_drafts,
                             step.draft_slots != nullptr};
    if (moves_seen != gpu.moves || (graphs.size() == MOST_GRAPHS && !graphs.count(shape)))
        graphs.clear();
    moves_seen = gpu.moves;
    if (!graphs.count(shape)) graphs.emplace(shape, record(*this, step));
    if (graphs[shape]) must(cudaGraphLaunch(graphs[shape].get(), gpu.stream()));
    else walk(*this, step);
}

void Program::fetch_picks(const step_plan &s) {
    const size_t bytes =
        s.end_op[-1].kind == LB_SAMPLE ? s.output_count * sizeof(lb_sampled_token) : 0;
    if (bytes) gpu.copy(landed_picks.get(), picks.get(), bytes, cudaMemcpyDeviceToHost);
    gpu.wait();
    if (bytes) memcpy(s.picks, landed_picks.get(), bytes);
}

void Program::run(const step_plan &s) {
    launch(stage(*this, s, nullptr));
    fetch_picks(s);
}

/* As a graph, or the small kernels would be timed waiting for the host. */
std::vector<lb_launch> Program::profile(const step_plan &s) {
    Timeline timeline;
    const auto graph = record(*this, stage(*this, s, nullptr), &timeline);
    if (!graph) must(cudaErrorMemoryAllocation);
    must(cudaGraphUpload(graph.get(), gpu.stream()));
    must(cudaGraphLaunch(graph.get(), gpu.stream()));
    fetch_picks(s);
    for (size_t i = 0; i < timeline.launches.size(); i++)
        timeline.launches[i].seconds = seconds_between(timeline.events[i], timeline.events[i + 1]);
    return timeline.launches;
}

void Program::resample(const step_plan &s, int output) {
    step_plan alone = s;
    alone.outputs += output;
    alone.output_count = 1;
    const Step step = stage(*this, alone, nullptr);
    Progress progress;
    Call c = call_for(*this, s.end_op[-1], step, progress);
    c.in[0].data = c.in[0][output];
    sample(c);
    fetch_picks(alone);
}

/* It does not wait, so the host goes on to the reply meanwhile. */
void Program::commit(const step_plan &s, const int *draft_slots) {
    launch(stage(*this, s, draft_slots));
}
