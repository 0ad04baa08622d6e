/* Shows the table of weight types to callers of the library. */
#include "core/formats.h"

bool lb_type_layout(int32_t type, int32_t *block_size, int32_t *block_bytes,
                    int32_t *header_bytes) {
    REQUIRE(in_range(type, LB_TYPE_COUNT), "unknown weight type");
    *block_size = FORMATS[type].columns;
    *block_bytes = FORMATS[type].bytes;
    *header_bytes = FORMATS[type].header_bytes;
    return true;
}
