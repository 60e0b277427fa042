// What the vocabulary shares with `dropout`.
#pragma once

namespace fusemm::ir {

/// Throws InvalidArgument unless `p` is a probability.
void check_dropout_rate(double p);

}  // namespace fusemm::ir
