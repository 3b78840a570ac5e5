// Stands in for CANN's header of this name. From CANN 9.1, Triton's launcher takes only the profiler's types from it.
#include <profiling/prof_api.h>

// The copy of that header in torch_npu lacks these. Nothing reads their values here.
enum { MSPROF_GE_TASK_TYPE_AIV, MSPROF_GE_TASK_TYPE_MIX_AIC, MSPROF_GE_TASK_TYPE_MIX_AIV };
