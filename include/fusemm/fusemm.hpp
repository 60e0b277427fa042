// All of fusemm.
#pragma once

#include "fusemm/checkpoint.hpp"
#include "fusemm/error.hpp"
#include "fusemm/function.hpp"
#include "fusemm/memory.hpp"
#include "fusemm/options.hpp"
#include "fusemm/packed.hpp"
#include "fusemm/plan.hpp"
#include "fusemm/quantized.hpp"
#include "fusemm/tensor.hpp"
#include "fusemm/tiling.hpp"
#include "fusemm/value.hpp"
