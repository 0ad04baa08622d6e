#include "core/common.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

static _Thread_local char reason[256];

const char *lb_error(void) { return reason; }

bool fail(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(reason, sizeof reason, format, arguments);
    va_end(arguments);
    return false;
}

void *new_array(size_t count, size_t size) {
    void *array = calloc(count ? count : 1, size);
    if (!array) fail("out of memory");
    return array;
}
