// What a graph would cost without fusemm, for a compiler that must choose between the two.
#pragma once

#include <functional>

#include "ir/graph.hpp"
#include "lower/problem.hpp"
#include "target/kernel.hpp"

namespace fusemm::api {

/// The time of each product in the vendor's library, and of one compiled pass between each two. A library is
/// taken to be level with `product_ns`, but for its lead.
double unfused_ns(const ir::Graph& graph, const target::Rates& rates,
                  const std::function<double(const lower::Problem&)>& product_ns);

}  // namespace fusemm::api
