#include "core/cache/recurrent_cache.h"

#include "core/device/ops.h"

namespace genscope {

void RecurrentCache::begin(Device device, DType windowType, const Dims& windowShape, const Dims& ssmShape) {
    if (!after_.ssm.defined()) {
        for (RecurrentState* state : {&before_, &after_}) {
            *state = {Tensor::allocate(device, windowType, windowShape),
                      Tensor::allocate(device, DType::Float32, ssmShape)};
        }
        ops::zero(before_.window);
        ops::zero(before_.ssm);
    }
    begun_ = true;
}

void RecurrentCache::commit() {
    if (begun_) std::swap(before_, after_);
    begun_ = false;
}

}  // namespace genscope
