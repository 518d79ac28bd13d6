// CMake compiles this file once for each instruction set, and defines the two macros.

#include "loops.h"

#include "pool.h"
#include "tile.h"

namespace jaxonehot {

const Loops JAXONEHOT_LOOPS = {JAXONEHOT_LOOPS_NAME, Pool, RunProgram};

}  // namespace jaxonehot
