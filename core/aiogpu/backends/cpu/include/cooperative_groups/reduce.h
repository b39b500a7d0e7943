#pragma once

#include "scan.h"

namespace cooperative_groups {

template <class Value, class Combine> Value reduce(const coalesced_group& group, Value value, Combine combine) {
    return group.shfl(inclusive_scan(group, value, combine), group.size() - 1);
}

}  // namespace cooperative_groups
