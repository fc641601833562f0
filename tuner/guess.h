#pragma once

#include "cache/store.h"
#include "tuner/builder.h"

namespace maskforge {

// Compiles the cost model's best guess in each layout, and stores them as unmeasured winners.
void store_guesses(Builder& builder, Store& store, const Problem& problem);

}  // namespace maskforge
