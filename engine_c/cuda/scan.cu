#include "cuda/scan.cuh"

#include <algorithm>
#include <vector>

Scan plan_scan(Arena &arena, const step_plan &plan, int first, int end) {
    const lb_row *rows = plan.rows;
    const auto is_draft = [&](int row) {
        return row != LB_NONE && plan.places[row].draft_index != LB_NONE;
    };
    const auto scan_row = [&](int row) {
        return ScanRow{row, !is_draft(row), !is_draft(rows[row].parent), rows[row].position == 0};
    };
    std::vector<ScanRow> scan_rows;
    std::vector<bool> has_child(end - first);
    Scan scan = {};
    for (int row = first; row < end; row++) {
        if (rows[row].parent != LB_NONE) has_child[rows[row].parent - first] = true;
        scan.last_position = imax(scan.last_position, rows[row].position);
        if (is_draft(row)) continue;
        scan_rows.push_back(scan_row(row));
        scan.plain_end = rows[row].position + 1;
    }
    for (int leaf = first; leaf < end; leaf++) {
        if (has_child[leaf - first]) continue;
        const size_t start = scan_rows.size();
        for (int row = leaf; is_draft(row); row = rows[row].parent)
            scan_rows.push_back(scan_row(row));
        std::reverse(scan_rows.begin() + start, scan_rows.end());
    }
    scan.length = (int)scan_rows.size();
    scan.scan_rows = arena.put(scan_rows.data(), scan.length);
    return scan;
}
